"""The KV cache on GPUs, and batches in the form that their kernels take."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from serve_app.engine.runner import Chunk
from serve_app.engine.transfer import upload
from serve_app.kernels import reference
from serve_app.kernels.reference import Layout
from serve_app.runners.cpu_cache import AttentionShape, pack_step
from serve_app.runners.paged.attention import Pass

BLOCK_SIZE = 16
_RUN_ROWS = 64  # query rows that share one pass over a head's keys and values


class GpuCache:
    """Each layer's blocks are on its own device. One more, the last, takes what padding writes."""

    def __init__(
        self, shape: AttentionShape, devices: Sequence[torch.device], dtype: torch.dtype
    ) -> None:
        self.shape, self.devices, self.dtype = shape, devices, dtype  # a device for each layer
        self.kernels: Any = reference  # or `kernels.cuda`, once it has been checked
        self.block_count = 0
        self._block = (BLOCK_SIZE, shape.kv_heads, shape.head_dim)
        self._layers: list[Tensor] = []

    @property
    def block_bytes(self) -> Counter[torch.device]:
        size = 2 * math.prod(self._block) * self.dtype.itemsize
        return Counter({device: size * count for device, count in Counter(self.devices).items()})

    def resize(self, block_count: int) -> None:
        """Forgets what it held."""
        self.block_count, self._layers = block_count, []
        # One allocation a device, since the allocator rounds each one up.
        stacks = {}
        for device, layers in Counter(self.devices).items():
            shape = (layers, 2, block_count + 1, *self._block)
            stacks[device] = iter(torch.zeros(shape, dtype=self.dtype, device=device))
        self._layers = [next(stacks[device]) for device in self.devices]

    def attend(
        self, call: Pass, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        cache = self._layers[call.layer]
        if call.step.slots.device != cache.device:  # the first layer on another GPU
            call.step = tree_map_only(Tensor, lambda tensor: tensor.to(cache.device), call.step)
        self.kernels.write_kv(cache, key, value, call.step)
        result: Tensor = self.kernels.attend(query.to(cache.dtype), cache, call.step, scale, window)
        return result


def lay_out(batch: Sequence[Chunk], shape: AttentionShape, device: torch.device) -> Layout:
    spans = [(chunk.start, len(chunk.tokens)) for chunk in batch]
    decoding = all(count == 1 for _, count in spans)
    run_tokens = 1 if decoding else max(1, _RUN_ROWS * shape.kv_heads // shape.heads)
    step = pack_step(batch, run_tokens)
    pages, places = np.divmod(step.positions, BLOCK_SIZE)
    slots = step.tables[step.sequences, pages] * BLOCK_SIZE + places
    arrays = step.positions, step.sequences, slots, step.tables, step.runs
    return Layout._make([*(upload(a, np.int32, device) for a in arrays), run_tokens, spans])
