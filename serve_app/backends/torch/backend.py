"""A family on torch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from serve_app.backends.context import LoadContext
from serve_app.backends.torch import devices
from serve_app.backends.torch.cache import PagedAttention, TorchCache
from serve_app.backends.torch.checks import use_gptq_kernel
from serve_app.backends.torch.executor import Executor
from serve_app.backends.torch.ops import TorchOps
from serve_app.backends.torch.sampler import TorchSampler
from serve_app.backends.torch.transfer import raising_memory_error
from serve_app.backends.torch.weights import TorchWeights
from serve_app.engine.batch import Batch
from serve_app.models.graph import Graph
from serve_app.models.ops import Family
from serve_app.planning.memory import stated_dtype


class TorchBackend:
    """Calls a family's forward pass an op at a time, or replays a CUDA graph of that."""

    @torch.inference_mode()
    @raising_memory_error()
    def __init__(self, family: Family, context: LoadContext) -> None:
        graph = Graph(family, context.generates)
        self._generates = context.generates
        self._family = family
        self.devices = devices.open_devices(context.config)
        dtype = self.devices.compute_type(context.config, stated_dtype(context.checkpoint.config))
        self.weights = TorchWeights(graph, context, self.devices, dtype)
        if self.devices.has_triton:
            use_gptq_kernel(self.weights.modules)
        self.sampler = TorchSampler()
        self.cache_spec = graph.cache_spec
        cache_devices = self.weights.layer_devices[: self.cache_spec.layer_count]
        cache = TorchCache(self.cache_spec, cache_devices, dtype)
        self.executor = Executor(self._run_family, cache, self.devices)
        self.executor.prepare(context, waits_for_device=bool(self.weights.experts))
        self.block_count = cache.block_count

    @torch.inference_mode()
    @raising_memory_error()
    def forward(self, batch: Batch) -> Any:
        result = self.executor.forward(batch)
        return result if self._generates else result.cpu().numpy()

    def _run_family(
        self,
        tokens: Tensor,
        logit_rows: Tensor,
        paged: PagedAttention,
        adapter_rows: Mapping[int, Tensor],
    ) -> Tensor:
        ops = TorchOps(self.weights, tokens, logit_rows, paged, adapter_rows)
        hidden = self._family.forward(ops)
        return self._family.logits(ops, hidden) if self._generates else hidden[logit_rows]
