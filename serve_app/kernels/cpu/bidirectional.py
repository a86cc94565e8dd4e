"""An encoder's attention, in which each token sees its whole sequence. It needs no KV cache.

A vector's lanes are 16 queries. So no lane is spent on a mask, and the softmax never adds across
lanes, which for short texts would cost as much as the products.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import rowwise, tiles
from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.emit import LANES, address
from serve_app.kernels.cpu.isa import HOST
from serve_app.kernels.cpu.jit import inlined, routine

Floats = NDArray[np.float32]

_ROWS = HOST.float_rows
_ZEROS = np.zeros(LANES, np.float32)


def scratch_size(head_dim: int, max_length: int) -> int:
    """Of `attend`'s scratch, in floats."""
    return (2 * head_dim + LANES) * (max_length + 3 * LANES)


@inlined
def attend(
    rows: Floats,  # one sequence's [tokens, columns]
    columns: tuple[int, int, int, int],  # of one head's queries, keys, values and result
    head_dim: int,
    scale: float,
    scratch: Floats,
) -> None:
    query_at, key_at, value_at, result_at = columns
    length = len(rows)
    stride = length | 1  # or rows of `values` could share a few cache sets
    lanes = scratch  # [head_dim, 16]: the queries, and later their results
    scores = lanes[head_dim * LANES :]  # [length, 16]
    keys = scores[length * LANES :]  # [length, head_dim]
    values = keys[length * head_dim :]  # [head_dim, stride]
    for token in range(length):
        rowwise.scaled_copy(rows[token][key_at:], scale, head_dim, keys[token * head_dim :])
        _strided_copy(rows[token][value_at:], 1, head_dim, values[token:], stride)

    for first in range(0, length, LANES):
        count = min(LANES, length - first)
        for lane in range(LANES):  # spare lanes repeat the last query
            query = rows[first + min(lane, count - 1)][query_at:]
            _strided_copy(query, 1, head_dim, lanes[lane:], LANES)
        _multiply(keys, head_dim, length, lanes, head_dim, scores)
        inverse = v.splat(1) / _exponentiate(scores, length)
        _multiply(values, stride, head_dim, scores, length, lanes)
        for at in range(0, head_dim * LANES, LANES):
            v.store(lanes, at, v.load(lanes, at) * inverse)
        for lane in range(count):
            _strided_copy(lanes[lane:], LANES, head_dim, rows[first + lane][result_at:], 1)


@routine
def _strided_copy(x: Floats, x_stride: int, count: int, out: Floats, out_stride: int) -> None:
    for i in range(count):  # unsigned, so that Numba does not check for counting from the end
        out[np.uint64(i * out_stride)] = x[np.uint64(i * x_stride)]


@routine
def _multiply(x: Floats, stride: int, rows: int, tile: Floats, depth: int, out: Floats) -> None:
    """out[rows, 16] = x[rows, depth] @ tile[depth, 16]"""
    zeros = (address(_ZEROS), 0)
    for row in range(0, rows, _ROWS):
        inputs = (address(x) + 4 * row * stride, 4 * stride)
        outputs = (address(out) + 4 * row * LANES, 4 * LANES)
        count = min(_ROWS, rows - row)
        tiles.float32_tile(count, inputs, address(tile), depth, address(tile), zeros, outputs)


@routine
def _exponentiate(scores: Floats, length: int) -> Any:
    """The softmax of each lane, but for the division by its sum, which is returned."""
    top = v.splat(-np.inf)
    for at in range(0, length * LANES, LANES):
        top = v.maximum(top, v.load(scores, at))
    total = v.splat(0)
    for at in range(0, length * LANES, LANES):
        weight = v.exp(v.load(scores, at) - top)
        v.store(scores, at, weight)
        total = total + weight
    return total
