"""The KV cache and the recurrent states, on torch devices."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from serve_app.arithmetic import ceil_div
from serve_app.engine.cache_spec import AttentionShape, CacheSpec
from serve_app.kernels.layout import Layout
from serve_app.planning.windows import LayerBytes


class TorchCache:
    """A paged KV cache, with each layer's blocks on that layer's device.

    One more block, the last, takes what the reference writes of padding.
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
        self.compute_dtype = dtype
        self.dtype = dtype  # of what it stores
        self.block_count = 0
        self.layers: list[Tensor] = []
        self._windowed: list[bool] = []  # of each layer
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
        self._windowed = self.spec.windowed
        kinds = list(zip(self.devices, self.spec.shapes, self._windowed, strict=True))
        # One allocation for all layers of a kind, since the allocator rounds each one up.
        stacks = {}
        for kind, layers in Counter(kinds).items():
            device, shape, windowed = kind
            blocks = self.spec.window_blocks if windowed else block_count
            size = layers, *self._layer_shape(shape, blocks + 1)
            stacks[kind] = iter(torch.zeros(size, dtype=self.dtype, device=device))
        self.layers = [next(stacks[kind]) for kind in kinds]

    def layout_of(self, layer: int, layout: Layout) -> Layout:
        """With the block tables that this layer follows."""
        return layout._replace(tables=layout.window_tables) if self._windowed[layer] else layout

    def _layer_shape(self, shape: AttentionShape, blocks: int) -> tuple[int, ...]:
        return 2, blocks, self.spec.block_size, shape.kv_heads, shape.head_dim
