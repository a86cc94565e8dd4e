"""What this process may use of its machine, which in a container is less than it sees."""

import math
import os
import subprocess
from pathlib import Path

import psutil

from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError
from serve_app.planning.gpu_memory import GIB

GPU_GB = "TOKENRAY_GPU_GB"  # for a cluster whose head has no GPU: Ray does not tell their memory


def thread_count(config: EngineConfig) -> int:
    if config.threads:
        return config.threads
    return math.ceil(config.cpus) if config.cpus else usable_cores()


def available_memory() -> int:
    limit = _cgroup_numbers("memory.max")
    available = psutil.virtual_memory().available
    return min(available, limit[0] - psutil.Process().memory_info().rss) if limit else available


def gpu_memory() -> int:
    """The bytes of the smallest GPU, or 0 if there is none. It loads no torch."""
    if stated := os.environ.get(GPU_GB, "").strip():
        if not stated.replace(".", "", 1).isdecimal():
            raise SetupError(f"{GPU_GB} is {stated!r}, but must be a number of GiB")
        return int(float(stated) * GIB)
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        mebibytes = subprocess.check_output(query, timeout=10).split()
        return min(map(int, mebibytes)) << 20
    except (OSError, subprocess.SubprocessError, ValueError):
        return 0


def usable_cores() -> int:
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
