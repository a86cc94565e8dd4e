"""Linear layers: `pack_input` readies a row, and `multiply` applies a matrix to all rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import dot, tiles
from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.dot import BLOCK
from serve_app.kernels.cpu.emit import LANES, address
from serve_app.kernels.cpu.isa import HOST
from serve_app.kernels.cpu.jit import kernel, routine
from serve_app.kernels.cpu.lazy_tiles import call_tile
from serve_app.kernels.cpu.number_types import ENCODINGS, NumberType
from serve_app.kernels.cpu.team import START, STOP, Worker, claim, start_helpers
from serve_app.kernels.cpu.tiles import PREFETCH_BYTES

Rows = tuple[int, int]  # an address, and the bytes from one row to the next

_INT8_IN_SHORTS = dot.sums_in_shorts(HOST, 8)
_LARGEST_MULTIPLIER = 126  # or 127 once rounded, so that a block's product is exact as a float32
# Of 32 packed inputs, by the matrix's NumberType.
_BLOCK_BYTES = tuple(
    4 * BLOCK if kind < NumberType.INT8 else dot.block_bytes(HOST, ENCODINGS[kind].bits)
    for kind in NumberType
)
_INPUT_CACHE_BYTES = 192 << 10  # input rows that stay in the L2 cache while tiles stream past


@routine
def rows_at(array: NDArray[np.float32], column: int) -> Rows:
    return address(array) + 4 * column, array.strides[0]


@routine
def pack_input(matrix: Any, row: NDArray[np.float32], packed: NDArray[np.float32]) -> None:
    """Write `row` in the form that `matrix` takes: as floats, or as int8 in blocks of 32."""
    if matrix.number_type == NumberType.BFLOAT16_PAIRS.value:
        for i in range(0, matrix.columns, LANES):
            v.store_bfloat16(packed, i, v.load(row, i))
        return
    if matrix.number_type < NumberType.INT8.value:
        for i in range(0, matrix.columns, LANES):
            v.store(packed, i, v.load(row, i))
        return
    if _INT8_IN_SHORTS and matrix.number_type == NumberType.INT8.value:
        _pack_for_shorts(matrix.order, matrix.columns, row, packed)
        return
    # A byte of 4-bit codes holds an even and an odd column, which are unpacked apart.
    evens_first = matrix.number_type >= NumberType.INT4.value
    # Read here, since any store might change `matrix` for all that the compiler knows.
    block_bytes = _BLOCK_BYTES[matrix.number_type]
    sums_halves = matrix.number_type == NumberType.Q6_K.value
    order = matrix.order
    for block in range(matrix.columns // BLOCK):
        a, b = _read(order, row, block * BLOCK), _read(order, row, block * BLOCK + LANES)
        reach = v.maximum(v.magnitude(a), v.magnitude(b))
        largest = max(v.lane_max(reach), np.float32(1e-20))
        inverse = v.splat(np.float32(127) / largest)
        a, b = v.nearest(a * inverse), v.nearest(b * inverse)
        at = block * block_bytes
        v.store_bytes(packed, at, a, evens_first)
        v.store_bytes(packed, at + LANES, b, evens_first)
        packed[(at + dot.SCALE_AT) // 4] = largest / np.float32(127)
        packed[(at + dot.MINUS_SUM_AT) // 4] = -v.lane_sum(a + b)
        if sums_halves:
            packed[(at + dot.FIRST_MINUS_SUM_AT) // 4] = -v.lane_sum(a)
            packed[(at + dot.MINUS_SUM_AT) // 4] = -v.lane_sum(b)


@routine
def _read(order: int, row: NDArray[np.float32], column: int) -> Any:
    return v.gather(row, order + 4 * column) if order else v.load(row, column)


@routine
def _pack_for_shorts(
    order: int, columns: int, row: NDArray[np.float32], packed: NDArray[np.float32]
) -> None:
    """As `dot.sums_in_shorts` needs: each input is its code * its eight's multiplier * a scale."""
    for block in range(columns // BLOCK):
        a, b = _read(order, row, block * BLOCK), _read(order, row, block * BLOCK + LANES)
        a_reach, b_reach = _reach(a), _reach(b)
        largest = max(v.lane_max(v.maximum(a_reach, b_reach)), np.float32(1e-20))
        scale = largest / np.float32(127 * _LARGEST_MULTIPLIER)
        inverse = v.splat(np.float32(1) / scale)
        at = block * _BLOCK_BYTES[NumberType.INT8.value]
        a = _pack_half(a * inverse, a_reach * inverse, packed, at, 0)
        b = _pack_half(b * inverse, b_reach * inverse, packed, at, 1)
        packed[(at + dot.SCALE_AT) // 4] = scale
        packed[(at + dot.MINUS_SUM_AT) // 4] = -v.lane_sum(a + b)


@routine
def _reach(values: Any) -> Any:
    """Each eight's size that must scale to 127. Rounding adds up to 1 to a pair, and 4 to a sum."""
    pairs = v.pair_sums(v.magnitude(values))
    return v.maximum(v.quad_maxima(pairs), v.quad_sums(pairs) * v.splat(127 / 251))


@routine
def _pack_half(values: Any, reach: Any, packed: NDArray[np.float32], at: int, half: int) -> Any:
    """Store 16 inputs, given in units of the block's scale. Return them as they were rounded."""
    multipliers = v.nearest(v.fma(reach, v.splat(1 / 127), v.splat(0.51)))  # upwards, and never 0
    codes = v.nearest(values / multipliers)
    starts = v.quad_sums(v.pair_sums(codes)) * v.splat(-128)
    v.store_bytes(packed, at + LANES * half, codes, False)
    v.store_two_shorts(packed, at + dot.STARTS_AT + 4 * half, starts)
    v.store_two_shorts(packed, at + dot.MULTIPLIERS_AT + 4 * half, multipliers)
    return codes * multipliers


@routine
def multiply(
    worker: Worker,
    matrix: Any,
    packed: Rows,
    out: Rows,
    start: int,
    end: int,
    add: bool,
) -> None:
    """out[start:end] = packed[start:end] @ matrix.T + (what it held if `add`, else the bias)"""
    step = matrix.tile_rows
    row_bytes = matrix.columns // BLOCK * _BLOCK_BYTES[matrix.number_type]
    unit = max(step, matrix.wide_rows)
    panel = max(4, _INPUT_CACHE_BYTES // max(1, row_bytes * unit)) * unit
    while claim(worker, matrix.tiles):
        for first in range(start, end, panel):
            last = min(end, first + panel)
            wide = (last - first) // unit * unit if matrix.wide_rows else 0
            for tile in range(worker[START], worker[STOP]):
                row = first
                while row < last:
                    is_wide = wide > 0 and row == first
                    count = wide if is_wide else min(step, last - row)
                    x = (packed[0] + row * packed[1], packed[1])
                    y = (out[0] + row * out[1] + 4 * LANES * tile, out[1])
                    initial = y if add else (matrix.bias + 4 * LANES * tile, 0)
                    _multiply_tile(matrix, tile, count, x, initial, y, is_wide)
                    row += count


@routine
def _multiply_tile(
    matrix: Any, tile: int, count: int, x: Rows, initial: Rows, y: Rows, is_wide: bool
) -> None:
    weights = matrix.weights + tile * matrix.tile_bytes
    groups = matrix.groups + tile * matrix.groups_bytes
    blocks = matrix.columns // BLOCK
    upcoming = weights + PREFETCH_BYTES
    if code := matrix.wide_code if is_wide else matrix.tile_code:
        call_tile(code, (count, x, weights, blocks, groups, matrix.group_shift, initial, y))
    elif matrix.number_type == NumberType.INT4.value:
        tiles.int4_tile(count, x, weights, blocks, groups, matrix.group_shift, initial, y)
    elif matrix.number_type == NumberType.INT8.value:
        tiles.int8_tile(count, x, weights, blocks, groups, matrix.group_shift, initial, y)
    elif matrix.number_type == NumberType.BFLOAT16.value:
        tiles.bfloat16_tile(count, x, weights, matrix.columns, upcoming, initial, y)
    elif matrix.number_type == NumberType.FLOAT16.value:
        tiles.float16_tile(count, x, weights, matrix.columns, upcoming, initial, y)
    else:
        tiles.float32_tile(count, x, weights, matrix.columns, upcoming, initial, y)


@kernel
def linear(
    worker: Worker,
    matrices: NDArray[np.void],  # one descriptor
    x: NDArray[np.float32],  # [rows, the matrix's padded inputs]
    packed: NDArray[np.float32],  # scratch [rows, the matrix's columns]
    out: NDArray[np.float32],
) -> None:
    """One whole linear layer."""
    start_helpers(worker)
    while claim(worker, len(x)):
        for row in range(worker[START], worker[STOP]):
            pack_input(matrices[0], x[row], packed[row])
    multiply(worker, matrices[0], rows_at(packed, 0), rows_at(out, 0), 0, len(x), False)
