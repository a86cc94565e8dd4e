"""Attention for a packed batch: writing its keys and values to the cache, then attending."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import attention, rowwise
from serve_app.kernels.cpu.attention import PAGE
from serve_app.kernels.cpu.jit import kernel, routine
from serve_app.kernels.cpu.team import START, STOP, THREAD, Worker, claim, start_helpers

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

# In a block, a layer has a key page and a value page for each KV head, from its `first` number on.
# Its `pool` is 1 if it is windowed, and else 0.
_LAYER_FIELDS = "heads", "kv_heads", "head_dim", "pool", "first", "page"
LAYER = np.dtype([(name, np.int64) for name in _LAYER_FIELDS])


class Step(NamedTuple):
    """A batch, as the kernels take it. Each row is one token."""

    positions: Ints  # [rows]
    ends: Ints  # [2, rows]: each sees the positions before its end: causally, and in a picture
    sequences: Ints  # [rows], an index into `tables`
    tables: tuple[Ints, Ints]  # by pool: [sequences, blocks]
    runs: Ints  # [runs, 2]: first row and row count of neighbouring tokens that attend together
    logit_rows: Ints
    row_starts: Ints  # [sequences + 1]
    long_ropes: Ints  # [sequences]: 1 for those that take RoPE's frequencies for a long context
    rope_positions: Ints  # [rows, 3]
    state_slots: Ints  # [sequences, 2]: the one to read, and the one to write


class Cache(NamedTuple):
    """The KV cache, and the scratch that attending to it needs."""

    layers: NDArray[np.void]  # of type `LAYER`
    blocks: tuple[NDArray[Any], NDArray[Any]]  # by pool: [blocks, numbers]
    states: Floats  # [slots, recurrent layers, numbers]
    queries: Floats  # scratch [threads, rows of a run * group, padded head_dim]
    scores: Floats  # scratch [threads, rows of a run * group, context]
    starts: NDArray[np.int64]  # scratch [threads, pages of the context + SPAN]
    narrowed: NDArray[Any]  # scratch [threads, at least 16] of the pages' type


@kernel
def paged_attention(
    worker: Worker,
    cache: Cache,
    step: Step,
    layer: int,
    values: Floats,  # [rows, queries, keys and values side by side, then room for the result]
    scale: float,
    window: int,
) -> None:
    """One whole attention layer."""
    start_helpers(worker)
    shape = cache.layers[layer]
    kv_width = shape.kv_heads * shape.head_dim
    key_start = shape.heads * shape.head_dim
    value_start = key_start + kv_width
    while claim(worker, len(step.positions)):
        for row in range(worker[START], worker[STOP]):
            qkv = values[row]
            write(worker, cache, step, layer, row, qkv[key_start:], qkv[value_start:])
    columns = 0, value_start + kv_width
    no_sinks = values[0][:0]
    attend(worker, cache, step, layer, values, columns, scale, window, 0.0, no_sinks, False)


@routine
def write(
    worker: Worker, cache: Cache, step: Step, layer: int, row: int, keys: Floats, values: Floats
) -> None:
    page, slot = divmod(step.positions[row], PAGE)
    shape = cache.layers[layer]
    block = cache.blocks[shape.pool][step.tables[shape.pool][step.sequences[row], page]]
    size = shape.head_dim
    narrowed = cache.narrowed[worker[THREAD]]
    for head in range(shape.kv_heads):
        pair = block[shape.first + 2 * head * shape.page :]
        key = keys[head * size :][:size]
        value = values[head * size :][:size]
        attention.write(pair, pair[shape.page :], slot, key, value, narrowed)


@routine
def attend(
    worker: Worker,
    cache: Cache,
    step: Step,
    layer: int,
    values: Floats,
    columns: tuple[int, int],  # of `values`: where the queries are, and where the result goes
    scale: float,
    window: int,
    cap: float,
    sinks: Floats,  # [heads], or empty
    sees_ahead: bool,  # in a picture
) -> None:
    shape = cache.layers[layer]
    kv_heads = shape.kv_heads
    size = shape.head_dim
    all_ends = step.ends[1 if sees_ahead else 0]
    scores = cache.scores[worker[THREAD]]
    group = shape.heads // kv_heads
    tables = step.tables[shape.pool]
    blocks = cache.blocks[shape.pool]
    while claim(worker, kv_heads * len(step.runs)):
        for item in range(worker[START], worker[STOP]):
            head, run = divmod(item, len(step.runs))
            first = step.runs[run, 0]
            queries = cache.queries[worker[THREAD]][: step.runs[run, 1] * group]
            for i in range(len(queries)):
                query = values[first + i // group][columns[0] + (head * group + i % group) * size :]
                rowwise.scaled_copy(query, scale, size, queries[i])
            ends = all_ends[first:][: step.runs[run, 1]]
            table = tables[step.sequences[first]][: (ends[-1] - 1) // PAGE + 1]
            keys = shape.first + 2 * head * shape.page
            starts = cache.starts[worker[THREAD]]
            pages = attention.locate(blocks, table, keys, shape.page, starts)
            position = step.positions[first]
            own_sinks = sinks[head * group :]
            attention.attend(
                pages, queries, size, group, position, ends, window, cap, own_sinks, scores
            )
            for i in range(len(queries)):
                result = values[first + i // group][
                    columns[1] + (head * group + i % group) * size :
                ]
                rowwise.scaled_copy(queries[i], 1.0, size, result)
