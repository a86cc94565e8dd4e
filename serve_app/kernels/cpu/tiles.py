"""The innermost loops: a few rows of activations times a tile of 16 weight rows.

Each loop is unrolled for every row count that fits in registers. Rows never mix, and each sums
its columns in order, which is what makes the kernels batch-invariant.

Operands are (address, bytes from one row to the next).
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from serve_app.kernels.cpu.dot import (
    MINUS_SUM_AT,
    SCALE_AT,
    Codes,
    block_bytes,
    block_products,
    code_shift,
    unpacked_lines,
)
from serve_app.kernels.cpu.emit import (
    F32,
    FLOATS,
    I8,
    I64,
    LANES,
    Emitter,
    Value,
    constant,
    primitive,
)
from serve_app.kernels.cpu.isa import HOST

GROUP_BYTES = 3 * LANES  # a tile's float16 scales, then its uint8 zero points
PREFETCH_BYTES = HOST.prefetch_bytes

_INT = types.int64
_ROWS = types.UniTuple(types.int64, 2)
TILE_PARAMETERS = (_INT, _ROWS, _INT, _INT, _INT, _INT, _ROWS, _ROWS)  # of a quantized one


def row_pointers(e: Emitter, operand: Value, count: int) -> list[Value]:
    start = e.ir.extract_value(operand, 0)
    stride = e.ir.extract_value(operand, 1)
    return [e.at(start, row, stride) for row in range(count)]


def rows_from(e: Emitter, operand: Value, first: Value) -> Value:
    start, stride = (e.ir.extract_value(operand, index) for index in range(2))
    return e.ir.insert_value(operand, e.ir.add(start, e.ir.mul(first, stride)), 0)


def start_sums(e: Emitter, initial: Value, count: int) -> list[Value]:
    return [e.variable(e.load_float32(row)) for row in row_pointers(e, initial, count)]


def store_sums(e: Emitter, sums: list[Value], out: Value) -> None:
    for total, row in zip(sums, row_pointers(e, out, len(sums)), strict=True):
        e.store(e.ir.load(total), row)


def emit_float_tile(
    load: Callable[[Emitter, Value], Value],
    width: int,
    e: Emitter,
    count: Value,
    x: Value,
    tile: Value,
    depth: Value,
    upcoming: Value,
    initial: Value,
    out: Value,
) -> None:
    """out[count, 16] = initial + x[count, depth] @ tile[depth, 16], prefetching `upcoming`."""
    for rows in e.each_case(count, range(1, e.isa.float_rows + 1)):
        sums = start_sums(e, initial, rows)
        inputs = row_pointers(e, x, rows)
        add_products(load, width, e, sums, inputs, tile, depth, upcoming)
        store_sums(e, sums, out)


def emit_paged_tile(
    load: Callable[[Emitter, Value], Value],
    width: int,
    e: Emitter,
    count: Value,
    x: Value,
    pieces: Value,
    upcoming: Value,
    offset: Value,
    depth: Value,
    initial: Value,
    out: Value,
) -> None:
    """The same for a tile in pieces of depth 16, each `offset` past an address in a list."""
    b = e.ir
    piece_depth = I64(LANES)
    for rows in e.each_case(count, range(1, e.isa.float_rows + 1)):
        sums = start_sums(e, initial, rows)
        inputs = row_pointers(e, x, rows)
        with e.loop(b.udiv(b.add(depth, I64(LANES - 1)), piece_depth)) as i:
            tile, ahead = (b.add(e.load(I64, e.at(at, i, 8)), offset) for at in (pieces, upcoming))
            left = e.call("llvm.smin.i64", I64, b.sub(depth, b.mul(i, piece_depth)), piece_depth)
            columns = [e.at(row, i, 4 * LANES) for row in inputs]
            add_products(load, width, e, sums, columns, tile, left, ahead)
        store_sums(e, sums, out)


def add_products(
    load: Callable[[Emitter, Value], Value],
    width: int,
    e: Emitter,
    sums: list[Value],
    inputs: list[Value],
    tile: Value,
    depth: Value,
    upcoming: Value,
) -> None:
    with e.loop(depth) as k:
        e.prefetch(e.at(upcoming, k, width * LANES))
        weights = load(e, e.at(tile, k, width * LANES))
        for total, row in zip(sums, inputs, strict=True):
            value = e.splat(e.load(F32, e.at(row, k, 4)))
            e.ir.store(e.fma(value, weights, e.ir.load(total)), total)


class Block(NamedTuple):
    """A tile's 32 columns at `index`, for some rows of activations."""

    index: Value
    sums: list[Value]  # each row's variable, to which the block is to be added
    quads: list[Value]  # each row's activations
    products: Callable[[int | None], list[Value]]  # each row's, for the whole block or one half


def each_block(
    e: Emitter,
    codes: Codes,
    count: Value,
    x: Value,
    tile: Value,
    blocks: Value,
    initial: Value,
    out: Value,
) -> Iterator[Block]:
    """Emit the caller's loop body for each block, between starting the sums and storing them."""
    e.align_stack()
    for rows in e.each_case(count, range(1, e.isa.integer_rows + 1)):
        sums = start_sums(e, initial, rows)
        yield from _blocks_in_registers(e, codes, sums, rows, x, tile, blocks)
        store_sums(e, sums, out)


def each_wide_block(
    e: Emitter,
    codes: Codes,
    count: Value,
    x: Value,
    tile: Value,
    blocks: Value,
    initial: Value,
    out: Value,
) -> Iterator[Block]:
    """The same for a multiple of `wide_rows`, which share the work of unpacking each block."""
    e.align_stack()
    for sums, own_x in each_group(e, e.isa.wide_rows, count, x, initial, out):
        yield from _blocks_in_registers(e, codes, sums, e.isa.wide_part, own_x, tile, blocks)


def each_group(
    e: Emitter, rows: int, count: Value, x: Value, initial: Value, out: Value
) -> Iterator[tuple[list[Value], Value]]:
    """Emit the caller's loop body for each so many `rows`, with their sums and activations."""
    with e.loop(e.ir.udiv(count, I64(rows))) as group:
        first = e.ir.mul(group, I64(rows))
        sums = start_sums(e, rows_from(e, initial, first), rows)
        # A store that misses the cache would hold up the next group's spills.
        for row in row_pointers(e, rows_from(e, out, first), rows):
            e.prefetch(row, to_write=True)
        yield sums, rows_from(e, x, first)
        store_sums(e, sums, rows_from(e, out, first))


def _blocks_in_registers(
    e: Emitter, codes: Codes, sums: list[Value], part: int, x: Value, tile: Value, blocks: Value
) -> Iterator[Block]:
    """The products of `part` rows fit in registers."""
    inputs = row_pointers(e, x, len(sums))
    with e.loop(blocks) as index:
        stored = e.at(tile, index, 64 * codes.bits)
        prefetch_codes(e, codes, stored)
        # Parts share what takes unpacking. Else each line is loaded as it is needed.
        is_shared = part < len(sums) and codes.bits < 8
        shared = list(unpacked_lines(e, codes, stored)) if is_shared else None

        def products(quads: list[Value], half: int | None) -> list[Value]:
            lines = shared or unpacked_lines(e, codes, stored)
            return block_products(e, codes, lines, quads, half)

        for first in range(0, len(sums), part):
            own = slice(first, first + part)
            quads = [e.at(row, index, block_bytes(e.isa, codes.bits)) for row in inputs[own]]
            yield Block(index, sums[own], quads, partial(products, quads))


def prefetch_codes(e: Emitter, codes: Codes, stored: Value) -> None:
    for line in range(codes.bits):
        e.prefetch(e.at(stored, PREFETCH_BYTES + 64 * line))


def emit_quantized_tile(
    bits: int,
    walk: Callable[..., Iterator[Block]],  # `each_block`, or one like it
    e: Emitter,
    count: Value,
    x: Value,
    tile: Value,
    blocks: Value,
    groups: Value,
    group_shift: Value,
    initial: Value,
    out: Value,
) -> None:
    """As `emit_float_tile`, for int8 activations and weights of `scale * (code - zero)`."""
    b = e.ir
    for block in walk(e, Codes(bits), count, x, tile, blocks, initial, out):
        group = e.at(groups, b.lshr(block.index, group_shift), I64(GROUP_BYTES))
        e.prefetch(e.at(group, PREFETCH_BYTES // bits))
        products = block.products(None)
        scale = e.load_float16(group)
        zero = b.uitofp(e.load(ir.VectorType(I8, LANES), e.at(group, 2 * LANES)), FLOATS)
        zero = b.fsub(zero, constant(FLOATS, code_shift(e, bits)))
        for total, product, row in zip(block.sums, products, block.quads, strict=True):
            x_scale = e.splat(e.load(F32, e.at(row, SCALE_AT)))
            minus_sum = e.splat(e.load(F32, e.at(row, MINUS_SUM_AT)))
            exact = e.fma(zero, minus_sum, b.sitofp(product, FLOATS))
            b.store(e.fma(exact, b.fmul(scale, x_scale), b.load(total)), total)


def compiled(name: str, emit: Any, integers: int) -> Any:
    emit.__name__ = name
    return primitive(types.void, _INT, _ROWS, *[_INT] * integers, _ROWS, _ROWS)(emit)


float32_tile = compiled("float32_tile", partial(emit_float_tile, Emitter.load_float32, 4), 3)
float16_tile = compiled("float16_tile", partial(emit_float_tile, Emitter.load_float16, 2), 3)
bfloat16_tile = compiled("bfloat16_tile", partial(emit_float_tile, Emitter.load_bfloat16, 2), 3)
float32_pages = compiled("float32_pages", partial(emit_paged_tile, Emitter.load_float32, 4), 4)
float16_pages = compiled("float16_pages", partial(emit_paged_tile, Emitter.load_float16, 2), 4)
int8_tile = compiled("int8_tile", partial(emit_quantized_tile, 8, each_block), 4)
int4_tile = compiled("int4_tile", partial(emit_quantized_tile, 4, each_block), 4)
