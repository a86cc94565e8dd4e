"""The KV cache that the CPU attention kernel uses, and batches in the form that it takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.runner import Chunk
from serve_app.kernels.cpu.attention import PAGE, SPAN
from serve_app.kernels.cpu.matrix import padded
from serve_app.kernels.cpu.memory import lazy_zeros
from serve_app.kernels.cpu.paged import Cache, Step
from serve_app.runners.budget import kv_block_count
from serve_app.runners.source import Source

NO_WINDOW = 2**30
_RUN_ROWS = 24  # query rows that share one pass over a head's keys and values


class AttentionShape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def run_tokens(self) -> int:
        return max(1, _RUN_ROWS * self.kv_heads // self.heads)


def make_cache(source: Source, shape: AttentionShape, blocks: int | None = None) -> Cache:
    # Weights as stored promise transformers' float32 results, so their cache is float32 too.
    dtype = np.dtype(np.uint16 if source.quantized else np.float32)
    block = (shape.layers, shape.kv_heads, 2, PAGE * padded(shape.head_dim))
    context = source.card.max_context
    blocks = blocks or kv_block_count(
        source.config, math.prod(block) * dtype.itemsize, -(-context // PAGE)
    )
    blocks = min(blocks, source.cache_tokens // PAGE)
    rows = source.team.size, shape.run_tokens * shape.heads // shape.kv_heads
    return Cache(
        heads=shape.heads,
        head_dim=shape.head_dim,
        pages=_staggered(blocks, block, dtype),
        queries=lazy_zeros((*rows, padded(shape.head_dim)), np.float32),
        scores=lazy_zeros((*rows, spaced(max(64, context))), np.float32),
        starts=lazy_zeros((source.team.size, max(64, context) // PAGE + 1 + SPAN), np.int64),
        narrowed=lazy_zeros((source.team.size, 64), dtype),
    )


def _staggered(count: int, block: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Blocks an odd number of heads apart, or one head's pages would share a few cache sets."""
    heads, head = math.prod(block[:2]), math.prod(block[2:])
    memory = lazy_zeros((count, heads | 1, head), dtype, huge_pages=True)
    return memory[:, :heads].reshape(count, *block)


def spaced(size: int) -> int:
    """An odd number of cache lines: rows a power of two apart would evict each other."""
    return padded(size) + 16


def pack_step(batch: Sequence[Chunk], run_tokens: int) -> Step:
    positions: list[int] = []
    sequences: list[int] = []
    wanted: list[int] = []
    runs: list[tuple[int, int]] = []
    tables = np.zeros((len(batch), max(len(chunk.blocks) for chunk in batch)), np.int32)
    for index, chunk in enumerate(batch):
        first, end = len(positions), len(positions) + len(chunk.tokens)
        positions += range(chunk.start, chunk.start + len(chunk.tokens))
        sequences += [index] * len(chunk.tokens)
        wanted += range(end - chunk.logits, end)
        runs += [(row, min(run_tokens, end - row)) for row in range(first, end, run_tokens)]
        tables[index, : len(chunk.blocks)] = chunk.blocks
    return Step(
        positions=np.array(positions, np.int32),
        sequences=np.array(sequences, np.int32),
        tables=tables,
        runs=np.array(runs, np.int32),
        wanted=np.array(wanted, np.int32),
    )
