"""The KV cache on torch devices, and batches in the form that its kernels take."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from serve_app.backends.torch.transfer import upload
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import CacheSpec
from serve_app.kernels import reference
from serve_app.kernels.reference import Layout

_RUN_ROWS = 64  # query rows that share one pass over a head's keys and values


class TorchCache:
    """A paged KV cache, with each layer's blocks on that layer's device.

    One more block, the last, takes what padding writes.
    """

    def __init__(
        self, spec: CacheSpec, devices: Sequence[torch.device], dtype: torch.dtype
    ) -> None:
        self.spec = spec
        self.devices = devices  # of each layer
        self.dtype = dtype
        self.kernels: Any = reference  # or `kernels.cuda`, once it has been checked
        self.block_count = 0
        self.layers: list[Tensor] = []

    @property
    def block_bytes(self) -> Counter[torch.device]:
        each = self.spec.block_bytes(self.dtype.itemsize) // self.spec.layer_count
        return Counter({device: each * count for device, count in Counter(self.devices).items()})

    def resize(self, block_count: int) -> None:
        """Forgets what it held."""
        self.block_count = block_count
        self.layers = []  # so that the old memory is free first
        block = self.spec.block_size, self.spec.shape.kv_heads, self.spec.shape.head_dim
        # One allocation a device, since the allocator rounds each one up.
        stacks = {}
        for device, layers in Counter(self.devices).items():
            shape = (layers, 2, block_count + 1, *block)
            stacks[device] = iter(torch.zeros(shape, dtype=self.dtype, device=device))
        self.layers = [next(stacks[device]) for device in self.devices]


class PagedAttention:
    """One batch's attention over a cache, layer after layer."""

    def __init__(self, cache: TorchCache, layout: Layout) -> None:
        self._cache = cache
        self.layout = layout

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        cap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        blocks = self._cache.layers[layer]
        kernels = self._cache.kernels
        if self.layout.slots.device != blocks.device:  # the first layer on another GPU
            self.layout = tree_map_only(Tensor, lambda t: t.to(blocks.device), self.layout)
        kernels.write_kv(blocks, key, value, self.layout)
        query = query.to(blocks.dtype)
        result: Tensor = kernels.attend(query, blocks, self.layout, scale, window, cap, sinks)
        return result


def lay_out(batch: Batch, spec: CacheSpec, device: torch.device) -> Layout:
    spans = [(int(batch.positions[rows.start]), len(rows)) for rows in batch.row_ranges]
    only_decodes = len(batch.tokens) == len(spans)
    heads, kv_heads, _ = spec.shape
    run_tokens = 1 if only_decodes else max(1, _RUN_ROWS * kv_heads // heads)
    layout = Layout(
        positions=upload(batch.positions, np.int32, device),
        sequences=upload(batch.row_sequences, np.int32, device),
        slots=upload(batch.slots(spec.block_size), np.int32, device),
        tables=upload(batch.block_tables, np.int32, device),
        runs=upload(batch.runs(run_tokens), np.int32, device),
        run_tokens=run_tokens,
        spans=spans,
    )
    if spec.short_context:
        long_ropes = upload(batch.long_ropes[batch.row_sequences], np.int32, device)
        layout = layout._replace(long_ropes=long_ropes)
    if batch.pictures:
        layout = layout._replace(
            ends=upload(batch.ends, np.int32, device),
            image_rows=upload(batch.image_rows, np.int32, device),
            image_vectors=upload(batch.image_vectors, np.float32, device),
        )
    if spec.causal:
        return layout
    return layout._replace(
        lengths=upload(batch.lengths, np.int32, device),
        token_types=upload(batch.token_types, np.int32, device),
    )
