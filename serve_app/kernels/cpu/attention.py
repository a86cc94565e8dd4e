"""Causal attention of a few neighbouring tokens over one head of a paged KV cache.

A page holds one head's keys or values for 16 positions, as the tiles that `tiles` multiplies:
keys are [head_dim, 16 positions], and values [head_dim / 16, 16 positions, 16].
Pages are float32, or float16 held as uint16.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import tiles
from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.emit import LANES, address
from serve_app.kernels.cpu.isa import HOST
from serve_app.kernels.cpu.jit import inlined, routine

PAGE = LANES  # positions
SPAN = 4  # value pages that are summed in registers, and how far ahead they are fetched
_KEYS_AHEAD = 2
_ROWS = HOST.float_rows
_ZEROS = np.zeros(LANES, np.float32)


class Pages(NamedTuple):
    """One sequence's keys and values, for one KV head of one layer."""

    starts: NDArray[np.int64]  # the key pages' addresses, by position; the last is repeated
    to_values: int  # bytes from a key page to its value page
    width: int  # bytes a number


@routine
def locate(
    blocks: NDArray[Any],  # [blocks, numbers]
    table: NDArray[np.int32],
    first: int,  # the key page's first number in a block; the value page follows it
    page_size: int,
    starts: NDArray[np.int64],  # scratch, with room for `SPAN` more pages than `table` has
) -> Pages:
    keys = address(blocks) + first * blocks.itemsize
    for page in range(len(table) + SPAN):
        starts[page] = keys + table[min(page, len(table) - 1)] * blocks.strides[0]
    return Pages(starts, page_size * blocks.itemsize, blocks.itemsize)


@routine
def write(
    keys: NDArray[Any],  # a page
    values: NDArray[Any],
    slot: int,
    key: NDArray[np.float32],
    value: NDArray[np.float32],
    narrowed: NDArray[Any],  # scratch for 16 numbers of the cache's type
) -> None:
    """Store one position. Up to 15 numbers past `key` and `value` are read, and never used."""
    for start in range(0, len(key), LANES):
        count = min(LANES, len(key) - start)
        _narrow(narrowed, v.load(key, start))
        for i in range(count):  # unsigned, so that Numba does not check for counting from the end
            keys[np.uint64((start + i) * PAGE + slot)] = narrowed[i]
        _narrow(values[start * PAGE + slot * LANES :], v.load(value, start))


@routine
def _narrow(target: NDArray[Any], vector: Any) -> None:
    if target.itemsize == 2:
        v.store_float16(target, 0, vector)
    else:
        v.store(target, 0, vector)


@inlined
def attend(
    pages: Pages,
    queries: NDArray[np.float32],  # [tokens * group, padded head_dim], scaled; becomes the result
    head_dim: int,
    group: int,  # query heads that share this KV head
    position: int,  # of the first token; the others follow it
    ends: NDArray[np.int32],  # [tokens], ascending: each sees the positions before its end
    window: int,
    cap: float,  # of a score's size, or 0
    sinks: NDArray[np.float32],  # [group], or empty
    scores: NDArray[np.float32],  # scratch [tokens * group, context]
) -> None:
    rows = len(queries)
    end = ends[-1]
    first_page = max(0, position + 1 - window) // PAGE
    end_page = (end + PAGE - 1) // PAGE
    zeros = (address(_ZEROS), 0)

    for page in range(first_page, end_page):
        for row in range(0, rows, _ROWS):
            x = (address(queries[row]), queries.strides[0])
            y = (address(scores[row]) + 4 * PAGE * page, scores.strides[0])
            _times_keys(pages, page, min(_ROWS, rows - row), x, head_dim, zeros, y)

    for row in range(rows):
        token, head = divmod(row, group)
        if cap:
            _soft_cap(scores[row], first_page * PAGE, end_page * PAGE, cap)
        oldest = max(0, position + token + 1 - window)
        sink = sinks[head] if len(sinks) else np.float32(-np.inf)
        _softmax(scores[row], first_page * PAGE, oldest, ends[token], end_page * PAGE, sink)

    for page in range(first_page, end_page, SPAN):
        depth = min(SPAN * PAGE, end - page * PAGE)  # beyond lie another request's leftovers
        for column in range(0, head_dim, LANES):
            for row in range(0, rows, _ROWS):
                x = (address(scores[row]) + 4 * PAGE * page, scores.strides[0])
                y = (address(queries[row]) + 4 * column, queries.strides[0])
                start = zeros if page == first_page else y
                _times_values(pages, page, column, min(_ROWS, rows - row), x, depth, start, y)


@routine
def _times_keys(
    pages: Pages, page: int, count: int, x: Any, depth: int, initial: Any, out: Any
) -> None:
    keys = pages.starts[page]
    upcoming = pages.starts[page + _KEYS_AHEAD]
    if pages.width == 2:
        tiles.float16_tile(count, x, keys, depth, upcoming, initial, out)
    else:
        tiles.float32_tile(count, x, keys, depth, upcoming, initial, out)


@routine
def _times_values(
    pages: Pages, page: int, column: int, count: int, x: Any, depth: int, initial: Any, out: Any
) -> None:
    pieces = address(pages.starts[page:])
    upcoming = address(pages.starts[page + SPAN :])
    offset = pages.to_values + column * PAGE * pages.width
    if pages.width == 2:
        tiles.float16_pages(count, x, pieces, upcoming, offset, depth, initial, out)
    else:
        tiles.float32_pages(count, x, pieces, upcoming, offset, depth, initial, out)


@routine
def _soft_cap(row: NDArray[np.float32], start: int, stop: int, cap: float) -> None:
    """x becomes cap * tanh(x / cap)."""
    for i in range(start, stop, LANES):
        grown = v.exp(v.load(row, i) * v.splat(2 / cap))
        v.store(row, i, v.splat(cap) * ((grown - v.splat(1)) / (grown + v.splat(1))))


@routine
def _softmax(
    row: NDArray[np.float32], start: int, first: int, end: int, stop: int, sink: Any
) -> None:
    """Softmax of row[first:end] and `sink`. The rest of row[start:stop] becomes 0."""
    for i in range(start, first):
        row[i] = -np.inf
    for i in range(end, stop):
        row[i] = -np.inf
    top = v.splat(sink)
    for i in range(start, stop, LANES):
        top = v.maximum(top, v.load(row, i))
    top = v.splat(v.lane_max(top))
    total = v.splat(0)
    for i in range(start, stop, LANES):
        weight = v.exp(v.load(row, i) - top)
        v.store(row, i, weight)
        total = total + weight
    sunk = v.lane_max(v.exp(v.splat(sink) - top))
    inverse = v.splat(np.float32(1) / (v.lane_sum(total) + sunk))
    for i in range(start, stop, LANES):
        v.store(row, i, v.load(row, i) * inverse)
