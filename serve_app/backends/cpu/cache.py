"""The KV cache that the CPU attention kernel uses, and batches in the form that it takes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.context import LoadContext
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import CacheSpec
from serve_app.kernels.cpu.attention import PAGE, SPAN
from serve_app.kernels.cpu.dot import BLOCK
from serve_app.kernels.cpu.matrix import padded
from serve_app.kernels.cpu.memory import lazy_zeros
from serve_app.kernels.cpu.paged import Cache, Step

_RUN_ROWS = 24  # query rows that share one pass over a head's keys and values


class CpuCache:
    """A paged KV cache in main memory, which takes its pages only as they are written."""

    def __init__(self, spec: CacheSpec, context: LoadContext) -> None:
        heads, kv_heads, head_dim = spec.shape
        # Weights as stored promise transformers' float32 results, so their cache is float32 too.
        dtype = np.dtype(np.uint16 if context.quantized else np.float32)
        block_bytes = spec.block_bytes(dtype.itemsize, head_alignment=BLOCK)
        affordable = context.host_block_count(
            block_bytes, spec.blocks_for(context.card.max_context)
        )
        self.block_count = min(affordable, context.max_cache_tokens // PAGE)
        self._run_tokens = max(1, _RUN_ROWS * kv_heads // heads)
        threads = context.team.size
        run_rows = self._run_tokens * heads // kv_heads
        positions = max(64, context.card.max_context)
        block = (spec.layer_count, kv_heads, 2, PAGE * padded(head_dim))
        self.arrays = Cache(
            heads=heads,
            head_dim=head_dim,
            pages=_staggered(self.block_count, block, dtype),
            queries=lazy_zeros((threads, run_rows, padded(head_dim)), np.float32),
            scores=lazy_zeros((threads, run_rows, spaced(positions)), np.float32),
            starts=lazy_zeros((threads, positions // PAGE + 1 + SPAN), np.int64),
            narrowed=lazy_zeros((threads, 64), dtype),
        )

    def step_for(self, batch: Batch) -> Step:
        return Step(
            positions=batch.positions,
            ends=batch.ends,
            sequences=batch.row_sequences,
            tables=batch.block_tables,
            runs=batch.runs(self._run_tokens),
            logit_rows=batch.logit_rows,
            row_starts=batch.row_starts,
            long_ropes=batch.long_ropes,
        )


def spaced(size: int) -> int:
    """An odd number of cache lines: rows a power of two apart would evict each other."""
    return padded(size) + 16


def _staggered(count: int, block: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Blocks an odd number of heads apart, or one head's pages would share a few cache sets."""
    heads = math.prod(block[:2])
    memory = lazy_zeros((count, heads | 1, math.prod(block[2:])), dtype, huge_pages=True)
    return memory[:, :heads].reshape(count, *block)
