"""One version of a model: what its replicas are made from, and what tells it from the next."""

import hashlib
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from serve_app.catalog import ModelSpec
from serve_app.config import ModelConfig
from serve_app.errors import SetupError, naming_model
from serve_app.plan import Machine, plan_model, usable_runners
from serve_app.planning.autoscaling import autoscaling_config
from serve_app.planning.eviction import Resources
from serve_app.planning.gpu_memory import GIB
from serve_app.runners.registry import FUSED, FUSED_GPU
from serve_app.weights.files import ModelFiles

_PROCESS_BYTES = GIB // 2  # a replica's libraries, activations and first KV blocks


@dataclass(frozen=True)
class Revision:
    """Two revisions with one key have the same replicas, and differ at most in their adapters."""

    key: str
    entry: ModelConfig  # as it was given; the spec has it with `auto` settled
    spec: ModelSpec
    need: Resources  # of one replica
    min_replicas: int
    starts_awake: bool
    adapter_ids: Mapping[str, str]  # by name: what a replica calls each

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def adapters(self) -> dict[str, ModelFiles]:
        """By their ids."""
        return {self.adapter_ids[name]: files for name, files in self.spec.adapters.items()}

    @property
    def all_files(self) -> list[ModelFiles]:
        spec = self.spec
        draft = [spec.draft.files] if spec.draft else []
        return [spec.files, spec.tokenizer, *draft, *spec.adapters.values()]


def make_revision(entry: ModelConfig, spec: ModelSpec, room: Resources) -> Revision:
    with naming_model(entry.name):
        scaling = autoscaling_config(spec.config)
    stamps = {name: _digest(files, _stamp(files)) for name, files in spec.adapters.items()}
    if _loads_adapters_later(spec):
        # With its stamp, so that no prefix is taken from the cache of an earlier one of its name.
        adapter_ids = {name: f"{name}@{stamp}" for name, stamp in stamps.items()}
        stamps = {}
    else:
        adapter_ids = {name: name for name in stamps}
    sources = [spec.files, spec.tokenizer, *([spec.draft.files] if spec.draft else [])]
    digest = _digest(_without_adapters(spec), stamps, *map(_stamp, sources))
    return Revision(
        key=f"{plain_name(entry.name)}.{digest}",
        entry=entry,
        spec=spec,
        need=_need(spec, counts_memory=math.isfinite(room.memory)),
        min_replicas=scaling.min_replicas,
        starts_awake=bool(scaling.min_replicas or scaling.initial_replicas),
        adapter_ids=adapter_ids,
    )


def plain_name(name: str) -> str:
    """For the names of processes and log files."""
    return re.sub(r"[^A-Za-z0-9.]+", "-", name)[-40:]


def _loads_adapters_later(spec: ModelSpec) -> bool:
    try:
        return usable_runners(spec) in ([FUSED], [FUSED_GPU])
    except SetupError:  # its replica will say why
        return False


def _without_adapters(spec: ModelSpec) -> ModelSpec:
    return replace(
        spec,
        adapters={},
        card=replace(spec.card, adapters=()),
        config=spec.config.model_copy(update={"adapters": {}}),
        engine_config=replace(spec.engine_config, adapters={}),
    )


def _need(spec: ModelSpec, counts_memory: bool) -> Resources:
    config = spec.config
    memory = 0.0
    if counts_memory and config.compute_device != "cuda":
        memory = _PROCESS_BYTES + (config.kv_cache_gb or 0) * GIB
        with suppress(SetupError):  # its replica will say why
            memory += plan_model(spec, Machine(free_memory=0)).weight_bytes or 0
    return Resources(config.gpu_share, config.cpus or 0, memory)


def _stamp(files: ModelFiles) -> list[tuple[str, int, int]]:
    """A hub revision never changes, but a user's folder may be trained into again."""
    source = Path(files.source)
    if not source.is_absolute():
        return []
    paths = [path for path in (source, *source.glob("*")) if path.is_file()]
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
