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
from serve_app.kernels.cpu.jit import routine

PAGE = LANES  # positions
KEYS, VALUES = 0, 1
_ROWS = HOST.float_rows
_ZEROS = np.zeros(LANES, np.float32)


class Pages(NamedTuple):
    """One sequence's keys and values, for one KV head of one layer."""

    table: NDArray[np.int32]  # its blocks, in order of position
    keys: int  # address of the key page in block 0
    values: int
    block_bytes: int
    width: int  # bytes a number


@routine
def locate(cache: NDArray[Any], table: NDArray[np.int32], layer: int, head: int) -> Pages:
    pair = cache[0, layer, head]
    return Pages(
        table, address(pair[KEYS]), address(pair[VALUES]), cache.strides[0], cache.itemsize
    )


@routine
def write(
    pair: NDArray[Any],  # [2, page]
    slot: int,
    key: NDArray[np.float32],
    value: NDArray[np.float32],
    narrowed: NDArray[Any],  # scratch for 16 numbers of the cache's type
) -> None:
    """Store one position. Up to 15 numbers past `key` and `value` are read, and never used."""
    for start in range(0, len(key), LANES):
        count = min(LANES, len(key) - start)
        _narrow(narrowed, v.load(key, start))
        for i in range(count):
            pair[KEYS, (start + i) * PAGE + slot] = narrowed[i]
        _narrow(pair[VALUES, start * PAGE + slot * LANES :], v.load(value, start))


@routine
def _narrow(target: NDArray[Any], vector: Any) -> None:
    if target.itemsize == 2:
        v.store_float16(target, 0, vector)
    else:
        v.store(target, 0, vector)


@routine
def attend(
    pages: Pages,
    queries: NDArray[np.float32],  # [tokens * group, padded head_dim], scaled; becomes the result
    head_dim: int,
    group: int,  # query heads that share this KV head
    position: int,  # of the first token; the others follow it
    window: int,
    scores: NDArray[np.float32],  # scratch [tokens * group, context]
) -> None:
    rows = len(queries)
    end = position + rows // group
    first_page = max(0, position + 1 - window) // PAGE
    end_page = (end + PAGE - 1) // PAGE
    zeros = (address(_ZEROS), 0)

    for page in range(first_page, end_page):
        keys, upcoming = _page_and_next(pages, pages.keys, page, end_page)
        for row in range(0, rows, _ROWS):
            x = (address(queries[row]), queries.strides[0])
            y = (address(scores[row]) + 4 * PAGE * page, scores.strides[0])
            _product(pages.width, min(_ROWS, rows - row), x, keys, head_dim, upcoming, zeros, y)

    for row in range(rows):
        seen = position + row // group + 1
        _softmax(scores[row], first_page * PAGE, max(0, seen - window), seen, end_page * PAGE)

    for page in range(first_page, end_page):
        values, upcoming = _page_and_next(pages, pages.values, page, end_page)
        depth = min(PAGE, end - page * PAGE)  # the rest of the page is another request's leftovers
        for column in range(0, head_dim, LANES):
            at = column * PAGE * pages.width
            for row in range(0, rows, _ROWS):
                x = (address(scores[row]) + 4 * PAGE * page, scores.strides[0])
                y = (address(queries[row]) + 4 * column, queries.strides[0])
                start = zeros if page == first_page else y
                count = min(_ROWS, rows - row)
                _product(pages.width, count, x, values + at, depth, upcoming + at, start, y)


@routine
def _page_and_next(pages: Pages, base: int, page: int, end_page: int) -> tuple[int, int]:
    following = pages.table[min(page + 1, end_page - 1)]
    return base + pages.table[page] * pages.block_bytes, base + following * pages.block_bytes


@routine
def _product(
    width: int, count: int, x: Any, tile: int, depth: int, upcoming: int, initial: Any, out: Any
) -> None:
    if width == 2:
        tiles.float16_tile(count, x, tile, depth, upcoming, initial, out)
    else:
        tiles.float32_tile(count, x, tile, depth, upcoming, initial, out)


@routine
def _softmax(row: NDArray[np.float32], start: int, first: int, end: int, stop: int) -> None:
    """Softmax of row[first:end]. The rest of row[start:stop] becomes 0, and so changes no sum."""
    for i in range(start, first):
        row[i] = -np.inf
    for i in range(end, stop):
        row[i] = -np.inf
    top = v.splat(-np.inf)
    for i in range(start, stop, LANES):
        top = v.maximum(top, v.load(row, i))
    top, total = v.splat(v.lane_max(top)), v.splat(0)
    for i in range(start, stop, LANES):
        weight = v.exp(v.load(row, i) - top)
        v.store(row, i, weight)
        total = total + weight
    inverse = v.splat(np.float32(1) / v.lane_sum(total))
    for i in range(start, stop, LANES):
        v.store(row, i, v.load(row, i) * inverse)
