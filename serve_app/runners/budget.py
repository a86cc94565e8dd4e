"""How much of the machine a replica takes when the config does not say."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from serve_app.errors import SetupError
from serve_app.runners.gpu.plan import GIB
from serve_app.weights.tensors import Tensors

if TYPE_CHECKING:  # the engine also runs where pydantic is not installed
    from serve_app.config import ModelConfig


def thread_count(config: "ModelConfig") -> int:
    if config.threads:
        return config.threads
    return math.ceil(config.cpus) if config.cpus else _usable_cores()


class Stored(NamedTuple):
    """The size of a checkpoint."""

    file_bytes: int
    float_count: int
    float_bytes: int

    @classmethod
    def of(cls, tensors: Tensors) -> "Stored":
        size = sum(path.stat().st_size for path in tensors.files)
        return cls(size, tensors.float_count, tensors.float_bytes)

    def loaded_bytes(self, config: "ModelConfig") -> int:
        if config.quantize == "none" and config.dtype == "auto":
            return self.file_bytes
        usual = 4 if config.dtype == "float32" else 2
        each = {"int4": 0.6, "int8": 1.1}.get(config.quantize, usual)
        return self.file_bytes + int(each * self.float_count) - self.float_bytes


def check_weights_fit(config: "ModelConfig", tensors: Tensors, available: int) -> None:
    """Refuse a model before loading it would have the process killed."""
    if (needed := Stored.of(tensors).loaded_bytes(config)) > available:
        advice = "choose a smaller model" if config.quantize == "int4" else "try 'quantize: int4'"
        raise SetupError(
            f"its weights need {needed / GIB:.1f} GiB, but {available / GIB:.1f} are free; {advice}"
        )


def kv_block_count(config: "ModelConfig", block_bytes: int, blocks_per_context: int) -> int:
    if config.kv_cache_gb:
        budget = int(config.kv_cache_gb * GIB)
    else:
        # Cached prefixes fill any budget in the end, so stay modest unless one context needs more.
        wanted = min(config.max_batch * blocks_per_context * block_bytes, 4 * GIB)
        budget = min(max(wanted, blocks_per_context * block_bytes), available_memory() // 2)
    if budget < block_bytes:
        raise SetupError(f"kv_cache_gb must be at least {block_bytes / GIB:.2g}, one block's size")
    return budget // block_bytes


def available_memory() -> int:
    limit = _cgroup_numbers("memory.max")
    available = psutil.virtual_memory().available
    return min(available, limit[0] - psutil.Process().memory_info().rss) if limit else available


def _usable_cores() -> int:
    # Two threads on one physical core share its vector units, and gain nothing.
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    if quota := _cgroup_numbers("cpu.max"):
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def _cgroup_numbers(name: str) -> list[int]:
    """A container's limit, or nothing where there is none."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []
