"""The KV cache that the CPU attention kernel uses, and batches in the form that it takes."""

import math

import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.backends.context import LoadContext
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import CacheSpec
from serve_app.kernels.cpu.attention import PAGE, SPAN
from serve_app.kernels.cpu.dot import BLOCK
from serve_app.kernels.cpu.matrix import padded
from serve_app.kernels.cpu.memory import lazy_zeros
from serve_app.kernels.cpu.paged import LAYER, Cache, Step
from serve_app.planning.windows import LayerBytes

_RUN_ROWS = 24  # query rows that share one pass over a head's keys and values


class CpuCache:
    """A paged KV cache in main memory, which takes its pages only as they are written."""

    def __init__(self, spec: CacheSpec, context: LoadContext) -> None:
        # Weights as stored promise transformers' float32 results, so their cache is float32 too.
        dtype = np.dtype(np.uint16 if context.rounds_activations else np.float32)
        block_bytes = spec.block_bytes(dtype.itemsize, head_alignment=BLOCK)
        per_state = ceil_div(4 * spec.state_layers * spec.state_size, block_bytes)
        affordable = context.host_block_count(block_bytes, context.context_blocks(spec, per_state))
        sizes = [LayerBytes("cpu", each.kv_heads * padded(each.head_dim)) for each in spec.shapes]
        self.spec, self.block_count = context.divide_cache(spec, affordable, per_state, sizes)
        group = max(shape.group for shape in spec.shapes)
        head_dim = max(shape.head_dim for shape in spec.shapes)
        self._run_tokens = max(1, _RUN_ROWS // group)
        threads = context.team.size
        run_rows = self._run_tokens * group
        positions = max(64, context.card.max_context)
        layers, block_numbers = _lay_out_blocks(self.spec)
        pools = zip((self.block_count, self.spec.window_blocks + 1), block_numbers, strict=True)
        blocks, window_blocks = (lazy_zeros(shape, dtype, huge_pages=True) for shape in pools)
        states = self.spec.state_slots + 2, spec.state_layers, spec.state_size
        self.arrays = Cache(
            layers=layers,
            blocks=(blocks, window_blocks),
            states=lazy_zeros(states, np.float32, huge_pages=True),
            queries=lazy_zeros((threads, run_rows, padded(head_dim)), np.float32),
            scores=lazy_zeros((threads, run_rows, spaced(positions)), np.float32),
            starts=lazy_zeros((threads, positions // PAGE + 1 + SPAN), np.int64),
            narrowed=lazy_zeros((threads, 64), dtype),
        )

    def step_for(self, batch: Batch) -> Step:
        return Step(
            positions=batch.positions,
            ends=np.array([batch.positions + 1, batch.ends]),
            sequences=batch.row_sequences,
            tables=(batch.block_tables, batch.window_tables),
            runs=batch.runs(self._run_tokens),
            logit_rows=batch.logit_rows,
            row_starts=batch.row_starts,
            long_ropes=batch.long_ropes,
            rope_positions=batch.rope_positions,
            state_slots=batch.state_slots,
        )


def spaced(size: int) -> int:
    """An odd number of cache lines: rows a power of two apart would evict each other."""
    return padded(size) + 16


def _lay_out_blocks(spec: CacheSpec) -> tuple[NDArray[np.void], list[int]]:
    """Where each layer is in a block; and for each pool, the numbers from a block to the next."""
    layers = []
    numbers = [0, 0]
    for shape, pool in zip(spec.shapes, spec.windowed, strict=True):
        page = PAGE * padded(shape.head_dim)
        layers.append((*shape, pool, numbers[pool], page))
        numbers[pool] += 2 * shape.kv_heads * page
    # An odd number of heads, or one head's pages would share a few cache sets.
    head = 2 * math.gcd(*(page for *_, page in layers))
    return np.array(layers, LAYER), [(count // head | 1) * head for count in numbers]
