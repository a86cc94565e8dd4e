"""Decode steps as CUDA graphs, which launch a whole forward pass in one call.

A graph has fixed shapes and addresses. So a batch is padded to the next captured size, and copied
into buffers that all graphs share.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from serve_app.arithmetic import ceil_div
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.transfer import upload
from serve_app.engine.batch import NO_ADAPTER, Batch
from serve_app.engine.cache_spec import BLOCK_SIZE
from serve_app.kernels.reference import Layout

_LARGEST = 256  # beyond this, launching is a small part of a step

# From tokens, the rows that need logits, and their layout, to logits.
DecodeStep = Callable[[Tensor, Tensor, Layout], Tensor]


def bucket_sizes(max_batch: int) -> list[int]:
    largest = min(max_batch, _LARGEST)
    return [size for size in (1, 2, 4, 8, *range(16, largest, 16)) if size < largest] + [largest]


class DecodeBuffers:
    """The graphs' inputs, at fixed addresses. They start as all padding.

    Each token is a row with a block table of its own, and padding is a token in the spare block.
    A sequence may have several rows, since a layer writes all keys and values before any attends.
    """

    def __init__(self, rows: int, max_context: int, spare_block: int, device: torch.device) -> None:
        self._spare_block = spare_block
        self._device = device
        # Rows of a multiple of 16 bytes: Triton compiles anew for a pointer of another alignment.
        self._columns = upload(self._padding(4 * ceil_div(rows, 4)), np.int32, device)
        table_shape = rows, ceil_div(max_context, BLOCK_SIZE)
        self._tables = torch.full(table_shape, spare_block, dtype=torch.int32, device=device)
        self._rows = torch.arange(rows, dtype=torch.int32, device=device)
        self._runs = torch.stack([self._rows, torch.ones_like(self._rows)], 1)

    def fill(self, batch: Batch, size: int) -> None:
        rows = len(batch.tokens)
        columns = self._padding(size)
        long_ropes = batch.long_ropes[batch.row_sequences]
        columns[:, :rows] = batch.tokens, batch.positions, batch.slots(BLOCK_SIZE), long_ropes
        width = batch.positions.max() // BLOCK_SIZE + 1
        tables = np.full((size, width), self._spare_block, np.int32)
        tables[:rows] = batch.block_tables[batch.row_sequences, :width]
        self._columns[:, :size] = upload(columns, np.int32, self._device)
        self._tables[:size, :width] = upload(tables, np.int32, self._device)

    def inputs(self, size: int) -> tuple[Tensor, Tensor, Layout]:
        """A `DecodeStep`'s arguments. The layout has no spans, since a replay runs no host code."""
        tokens, positions, slots, long_ropes = self._columns[:, :size]
        rows = self._rows[:size]
        layout = Layout(positions, rows, slots, self._tables[:size], self._runs[:size], 1, [])
        return tokens, rows, layout._replace(long_ropes=long_ropes)

    def _padding(self, size: int) -> np.ndarray:
        """[4, size]: tokens, positions, slots and `Layout.long_ropes`."""
        columns = np.zeros((4, size), np.int32)
        columns[2] = self._spare_block * BLOCK_SIZE
        return columns


class DecodeGraphs:
    """A captured decode step for each of some batch sizes."""

    def __init__(
        self, step: DecodeStep, buffers: DecodeBuffers, sizes: list[int], devices: Devices
    ) -> None:
        self.sizes = sizes
        self._step = step
        self._buffers = buffers
        self._logits = torch.empty_like(step(*buffers.inputs(sizes[-1])), dtype=torch.float32)
        # The largest first, so that the others fit in the memory that it took.
        self._replays = {n: devices.capture(partial(self._compute, n)) for n in reversed(sizes)}

    def can_run(self, batch: Batch) -> bool:
        rows = len(batch.tokens)
        has_adapter = (batch.adapters != NO_ADAPTER).any()
        is_plain = not has_adapter and not batch.pictures
        return rows == len(batch.logit_rows) and rows <= self.sizes[-1] and is_plain

    def run(self, batch: Batch) -> Tensor:
        rows = len(batch.tokens)
        size = next(size for size in self.sizes if size >= rows)
        self._buffers.fill(batch, size)
        self._replays[size]()
        return self._logits[:rows]

    def both_ways(self, batch: Batch, size: int) -> tuple[Tensor, Tensor]:
        """The logits of the graph of `size`, and those of the same padded batch without it."""
        self._buffers.fill(batch, size)
        self._logits.fill_(torch.nan)
        self._replays[size]()
        return self._logits[:size], self._step(*self._buffers.inputs(size))

    def _compute(self, size: int) -> None:
        self._logits[:size] = self._step(*self._buffers.inputs(size))
