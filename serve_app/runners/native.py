"""Our own forward pass: a family from `models/` on a backend from `backends/`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Protocol

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.backend import CpuBackend
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import CacheSpec
from serve_app.engine.sampling import Sampler
from serve_app.models.ops import Family
from serve_app.models.registry import family_for
from serve_app.runners.base import BaseRunner
from serve_app.runners.pooler import load_pooler
from serve_app.weights.lora import Adapter


class Backend(Protocol):
    """A family's weights and KV cache on one kind of device, and its ops on them."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    @property
    def block_count(self) -> int: ...

    @property
    def sampler(self) -> Sampler: ...

    def forward(self, batch: Batch) -> Any: ...

    def set_adapters(self, context: LoadContext) -> None: ...


class NativeRunner(BaseRunner):
    """Runs the family that the checkpoint's config.json names."""

    def __init__(self, context: LoadContext) -> None:
        super().__init__(context)
        self.backend = self.open_backend(family_for(context.checkpoint.config, context.generates))
        self.cache_spec = self.backend.cache_spec
        self.max_step_tokens = context.max_step_tokens(self.cache_spec)
        self.block_count = self.backend.block_count
        self.sampler = self.backend.sampler
        if context.pooling:
            self.pooler = load_pooler(context.pooling, context.checkpoint)

    def open_backend(self, family: Family) -> Backend:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Any:
        return self.backend.forward(batch)

    def change_adapters(self, kept: Collection[str], new: Mapping[str, Adapter]) -> None:
        """Call it between steps. If a new one does not fit, all stays as it was."""
        adapters = {name: old for name, old in self.context.adapters.items() if name in kept}
        context = replace(self.context, adapters={**adapters, **new})
        self.backend.set_adapters(context)
        self.context = context
        self.adapter_names = list(context.adapters)


class FusedRunner(NativeRunner):
    """The native runner on the CPU kernels. It imports no torch."""

    name = "fused"

    def open_backend(self, family: Family) -> Backend:
        return CpuBackend(family, self.context)


class FusedGpuRunner(NativeRunner):
    """The native runner on torch: for GPUs, and on CPU tensors for checking."""

    name = "fused-gpu"

    def open_backend(self, family: Family) -> Backend:
        from serve_app.backends.torch.backend import TorchBackend
        from serve_app.backends.torch.parallel import ParallelBackend

        kind = ParallelBackend if self.context.config.tensor_parallel else TorchBackend
        backend = kind(family, self.context)
        self.fast_paths = backend.fast_paths
        self.lost = backend.lost
        self.can_overlap = self.context.generates
        return backend
