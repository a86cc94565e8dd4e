"""The KV cache on torch devices, and batches in the form that its kernels take."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from serve_app.arithmetic import ceil_div
from serve_app.backends.torch.transfer import upload
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import AttentionShape, CacheSpec
from serve_app.kernels import reference
from serve_app.kernels.reference import Layout, StateGroup
from serve_app.planning.windows import LayerBytes

_RUN_ROWS = 64  # query rows that share one pass over a head's keys and values
_RUN_NUMBERS = 64 * 128  # of those rows together, which a GPU keeps in its registers


class TorchCache:
    """A paged KV cache, with each layer's blocks on that layer's device.

    One more block, the last, takes what padding writes.
    """

    def __init__(
        self,
        spec: CacheSpec,
        devices: Sequence[torch.device],
        dtype: torch.dtype,
        state_devices: Sequence[torch.device] = (),  # of each recurrent layer
    ) -> None:
        self.spec = spec
        self.devices = devices  # of each layer
        self.dtype = dtype
        self.kernels: Any = reference  # or `kernels.cuda`, once it has been checked
        self.block_count = 0
        self.layers: list[Tensor] = []
        self.windowed: list[bool] = []  # of each layer
        self._state_devices = state_devices
        self.states: list[Tensor] = []  # each recurrent layer's: [slots, numbers]

    @property
    def layer_bytes(self) -> list[LayerBytes]:
        return [
            LayerBytes(device, math.prod(self._layer_shape(shape, 1)) * self.dtype.itemsize)
            for device, shape in zip(self.devices, self.spec.shapes, strict=True)
        ]

    @property
    def block_bytes(self) -> Counter[Hashable]:
        sizes: Counter[Hashable] = Counter()
        for device, size in self.layer_bytes:
            sizes[device] += size
        return sizes

    @property
    def blocks_per_state(self) -> int:
        """On the device where a state takes the most."""
        sizes = self.block_bytes
        ratios = (
            ceil_div(4 * layers * self.spec.state_size, max(1, sizes[device]))
            for device, layers in Counter(self._state_devices).items()
        )
        return max(ratios, default=0)

    def resize(self, block_count: int) -> None:
        """Forgets what it held."""
        self.block_count = block_count
        self.layers = []  # so that the old memory is free first
        self.states = []
        state_shape = self.spec.state_slots + 2, self.spec.state_size
        self.states = [torch.zeros(state_shape, device=device) for device in self._state_devices]
        self.windowed = self.spec.windowed
        kinds = list(zip(self.devices, self.spec.shapes, self.windowed, strict=True))
        # One allocation for all layers of a kind, since the allocator rounds each one up.
        stacks = {}
        for kind, layers in Counter(kinds).items():
            device, shape, windowed = kind
            blocks = self.spec.window_blocks if windowed else block_count
            size = layers, *self._layer_shape(shape, blocks + 1)
            stacks[kind] = iter(torch.zeros(size, dtype=self.dtype, device=device))
        self.layers = [next(stacks[kind]) for kind in kinds]

    def _layer_shape(self, shape: AttentionShape, blocks: int) -> tuple[int, ...]:
        return 2, blocks, self.spec.block_size, shape.kv_heads, shape.head_dim


class PagedAttention:
    """One batch's attention over a cache, layer after layer."""

    def __init__(self, cache: TorchCache, layout: Layout) -> None:
        self._cache = cache
        self.layout = layout
        self.states = cache.states

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        self.write(layer, key, value)
        return self.read(layer, query, scale, window)

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        blocks = self._blocks(layer)
        self._cache.kernels.write_kv(blocks, key, value, self._layout_of(layer))

    def read(
        self,
        layer: int,
        query: Tensor,
        scale: float,
        window: int,
        cap: float = 0.0,
        sinks: Tensor | None = None,
        sees_ahead: bool = True,
    ) -> Tensor:
        blocks = self._blocks(layer)
        layout = self._layout_of(layer)
        layout = layout if sees_ahead else layout._replace(ends=None)
        moved = query.to(blocks.device, blocks.dtype)  # a later layer may read this one's cache
        result: Tensor = self._cache.kernels.attend(
            moved, blocks, layout, scale, window, cap, sinks
        )
        return result.to(query.device)

    def _layout_of(self, layer: int) -> Layout:
        layout = self.layout
        if not self._cache.windowed[layer]:
            return layout
        assert layout.window_slots is not None and layout.window_tables is not None
        return layout._replace(slots=layout.window_slots, tables=layout.window_tables)

    def _blocks(self, layer: int) -> Tensor:
        blocks = self._cache.layers[layer]
        if self.layout.slots.device != blocks.device:  # the first layer on another GPU
            self.layout = tree_map_only(Tensor, lambda t: t.to(blocks.device), self.layout)
        return blocks


def lay_out(batch: Batch, spec: CacheSpec, device: torch.device) -> Layout:
    spans = [(int(batch.positions[rows.start]), len(rows)) for rows in batch.row_ranges]
    only_decodes = len(batch.tokens) == len(spans)
    run_tokens = 1 if only_decodes else min(_run_tokens(group.shape) for group in spec.groups)
    layout = Layout(
        positions=upload(batch.positions, np.int32, device),
        sequences=upload(batch.row_sequences, np.int32, device),
        slots=upload(batch.slots(spec.block_size), np.int32, device),
        tables=upload(batch.block_tables, np.int32, device),
        runs=upload(batch.runs(run_tokens), np.int32, device),
        run_tokens=run_tokens,
        spans=spans,
    )
    if spec.window:
        layout = layout._replace(
            window_slots=upload(batch.slots(spec.block_size, windowed=True), np.int32, device),
            window_tables=upload(batch.window_tables, np.int32, device),
        )
    if spec.short_context:
        long_ropes = upload(batch.long_ropes[batch.row_sequences], np.int32, device)
        layout = layout._replace(long_ropes=long_ropes)
    if spec.state_layers:
        layout = layout._replace(state_groups=_state_groups(batch, device))
    if any(pictures[0].grid for pictures in batch.sequence_pictures if pictures):
        layout = layout._replace(rope_positions=upload(batch.rope_positions, np.int32, device))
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


def _state_groups(batch: Batch, device: torch.device) -> list[StateGroup]:
    row_ranges = batch.row_ranges
    by_length = defaultdict(list)
    for sequence, rows in enumerate(row_ranges):
        by_length[len(rows)].append(sequence)
    groups = []
    for sequences in by_length.values():
        arrays = [row_ranges[index] for index in sequences], *batch.state_slots[sequences].T
        groups.append(StateGroup(*(upload(array, np.int64, device) for array in arrays)))
    return groups


def _run_tokens(shape: AttentionShape) -> int:
    return max(1, min(_RUN_ROWS, _RUN_NUMBERS // shape.head_dim) // shape.group)
