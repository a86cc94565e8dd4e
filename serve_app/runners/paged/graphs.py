"""Decode steps as CUDA graphs, which launch a whole forward pass in one call.

A graph has fixed shapes and addresses. So a batch is padded to the next captured size, and copied
into buffers that all graphs share.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.runner import Chunk
from serve_app.engine.transfer import upload
from serve_app.kernels.reference import Layout
from serve_app.runners.gpu.devices import Gpus
from serve_app.runners.paged.gpu_cache import BLOCK_SIZE

_LARGEST = 256  # beyond this, launching is a small part of a step

Model = Callable[[Tensor, Tensor, Layout], Tensor]  # (tokens, rows wanted, layout) to logits


def bucket_sizes(max_batch: int) -> list[int]:
    largest = min(max_batch, _LARGEST)
    return [size for size in (1, 2, 4, 8, *range(16, largest, 16)) if size < largest] + [largest]


class DecodeBuffers:
    """Each token is a row with a block table of its own. Padding is a token in the spare block.

    A sequence may have several, since a layer writes all keys and values before any row attends.
    """

    def __init__(self, rows: int, max_context: int, spare_block: int, device: torch.device) -> None:
        self._spare, self._device = spare_block, device

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        # Rows of a multiple of 16 bytes: Triton compiles anew for a pointer of another alignment.
        self._columns = zeros(3, -(-rows // 4) * 4)  # tokens, positions and slots
        self._tables = zeros(rows, -(-max_context // BLOCK_SIZE))
        self._rows = torch.arange(rows, dtype=torch.int32, device=device)
        self._runs = torch.stack([self._rows, torch.ones_like(self._rows)], 1)

    def fill(self, batch: Sequence[Chunk], size: int) -> None:
        columns = np.zeros((3, size), np.int32)
        columns[2] = self._spare * BLOCK_SIZE
        rows = [(c, *at) for c in batch for at in enumerate(c.tokens, c.start)]
        width = max((position for _, position, _ in rows), default=0) // BLOCK_SIZE + 1
        tables = np.full((size, width), self._spare, np.int32)
        for row, (chunk, position, token) in enumerate(rows):
            page, place = divmod(position, BLOCK_SIZE)
            columns[:, row] = token, position, chunk.blocks[page] * BLOCK_SIZE + place
            tables[row, : page + 1] = chunk.blocks[: page + 1]
        self._columns[:, :size] = upload(columns, np.int32, self._device)
        self._tables[:size, :width] = upload(tables, np.int32, self._device)

    def inputs(self, size: int) -> tuple[Tensor, Tensor, Layout]:
        """A `Model`'s arguments. The layout has no spans, since a replay runs no host code."""
        tokens, positions, slots = self._columns[:, :size]
        rows, tables, runs = self._rows[:size], self._tables[:size], self._runs[:size]
        return tokens, rows, Layout(positions, rows, slots, tables, runs, 1, [])


class DecodeGraphs:
    def __init__(self, model: Model, buffers: DecodeBuffers, sizes: list[int], gpus: Gpus) -> None:
        self.sizes, self._model, self._buffers = sizes, model, buffers
        buffers.fill([], sizes[-1])
        self._logits = torch.empty_like(model(*buffers.inputs(sizes[-1])), dtype=torch.float32)
        # The largest first, so that the others fit in the memory that it took.
        self._replays = {size: gpus.capture(partial(self._compute, size)) for size in sizes[::-1]}

    def can_run(self, batch: Sequence[Chunk]) -> bool:
        return sum(chunk.logits for chunk in batch) <= self.sizes[-1] and all(
            len(chunk.tokens) == chunk.logits and not chunk.job.adapter for chunk in batch
        )

    def run(self, batch: Sequence[Chunk]) -> Tensor:
        rows = sum(chunk.logits for chunk in batch)
        size = next(size for size in self.sizes if size >= rows)
        self._buffers.fill(batch, size)
        self._replays[size]()
        return self._logits[:rows]

    def both_ways(self, batch: Sequence[Chunk], size: int) -> tuple[Tensor, Tensor]:
        """The logits of the graph of `size`, and those of the same padded batch without it."""
        self._buffers.fill(batch, size)
        self._logits.fill_(torch.nan)
        self._replays[size]()
        return self._logits[:size], self._model(*self._buffers.inputs(size))

    def _compute(self, size: int) -> None:
        self._logits[:size] = self._model(*self._buffers.inputs(size))
