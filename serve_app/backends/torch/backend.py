"""A family on torch."""

from concurrent.futures import Future
from typing import Any

import torch

from serve_app.backends.context import LoadContext
from serve_app.backends.reading import checked_adapters
from serve_app.backends.torch import devices
from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.executor import Executor
from serve_app.backends.torch.sampler import TorchSampler
from serve_app.backends.torch.shard_reading import open_shard, shard_context
from serve_app.backends.torch.sharding import Shard
from serve_app.backends.torch.stages import family_forward
from serve_app.backends.torch.transfer import raising_memory_error
from serve_app.backends.torch.weights import TorchWeights
from serve_app.engine.batch import Batch
from serve_app.models.graph import Graph
from serve_app.models.ops import Attention, Family, GatedDelta
from serve_app.planning.memory import stated_dtype


class TorchBackend:
    """Calls a family's forward pass an op at a time, or replays a CUDA graph of that."""

    @torch.inference_mode()
    @raising_memory_error()
    def __init__(self, family: Family, context: LoadContext) -> None:
        graph = Graph(family, context.generates)
        self._generates = context.generates
        self.devices = devices.open_devices(context.config)
        self.fast_paths = self.devices.fast_paths
        self.lost: Future[BaseException] = Future()  # set when another rank has gone
        self._shard: Shard | None = None
        if self.devices.ranks.count > 1:  # from here on, the model is just a smaller one
            self._shard = open_shard(graph, context, self.devices.ranks.index)
            graph = self._shard.graph
            context = shard_context(context, self._shard)
        self._graph = graph
        dtype = self.devices.compute_type(context.config, stated_dtype(context.checkpoint.config))
        self.weights = TorchWeights(graph, context, self.devices, dtype)
        if self._shard:
            self.weights.row_split = self._shard.row_split
        self.sampler = TorchSampler(self.devices)
        cache = self._make_cache(graph, dtype)
        forward = family_forward(graph, self.weights, cache)
        self.executor = Executor(forward, cache, self.devices, context)
        self.executor.prepare()
        self.cache_spec = cache.spec
        self.block_count = cache.block_count

    @torch.inference_mode()
    @raising_memory_error()
    def forward(self, batch: Batch) -> Any:
        result = self.executor.forward(batch)
        return result if self._generates else result.cpu().numpy()

    @torch.inference_mode()
    @raising_memory_error()
    def set_adapters(self, context: LoadContext) -> None:
        if self._shard:
            context = shard_context(context, self._shard)
        self.weights.set_adapters(checked_adapters(context, self._graph))
        self.executor.adapters_changed()

    def _make_cache(self, graph: Graph, dtype: torch.dtype) -> TorchCache:
        spec = graph.cache_spec
        places = self.weights.op_devices
        cache_devices = [places[op] for op in graph.ops(Attention)][: spec.layer_count]
        state_devices = [places[op] for op in graph.ops(GatedDelta)]
        return TorchCache(spec, cache_devices, dtype, state_devices)
