"""The innermost loops for the number types that only some checkpoints have. See `tiles.py`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llvmlite import ir

from serve_app.kernels.cpu import tiles
from serve_app.kernels.cpu.dot import (
    BLOCK,
    FIRST_MINUS_SUM_AT,
    FP4_ZERO,
    MINUS_SUM_AT,
    SCALE_AT,
    Codes,
)
from serve_app.kernels.cpu.emit import (
    F32,
    FLOATS,
    HALVES,
    I8,
    I64,
    INTS,
    LANES,
    Emitter,
    Value,
    constant,
)
from serve_app.kernels.cpu.number_types import (
    ENCODINGS,
    FLOAT8_GROUP,
    Q4_K_GROUP,
    Q6_K_GROUP,
    Q6_K_ZERO,
    SUPER_BLOCK,
    NumberType,
)
from serve_app.kernels.cpu.tiles import PREFETCH_BYTES, Block

_LANE_BYTES = ir.VectorType(I8, LANES)


def _emit_float8_tile(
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
    """As `tiles.emit_quantized_tile`, but the activations stay floats."""
    b = e.ir
    for rows in e.each_case(count, range(1, e.isa.float_rows + 1)):
        sums = tiles.start_sums(e, initial, rows)
        inputs = tiles.row_pointers(e, x, rows)
        with e.loop(blocks) as block:
            scale = e.load_float32(e.at(groups, b.lshr(block, group_shift), FLOAT8_GROUP.itemsize))
            load = partial(_load_float8, b.fmul(scale, constant(FLOATS, 2.0**8)))
            codes = e.at(tile, block, BLOCK * LANES)
            columns = [e.at(row, block, 4 * BLOCK) for row in inputs]
            upcoming = e.at(codes, PREFETCH_BYTES)
            tiles.add_products(load, 1, e, sums, columns, codes, I64(BLOCK), upcoming)
        tiles.store_sums(e, sums, out)


def _load_float8(scale: Value, e: Emitter, pointer: Value) -> Value:
    """Moved into a float16's places, an e4m3's bits mean its value over 2**8, subnormals too."""
    b = e.ir
    bits = b.shl(b.sext(e.load(_LANE_BYTES, pointer), HALVES), constant(HALVES, 7))
    return b.fmul(e.widen_float16(b.and_(bits, constant(HALVES, 0xBFFF))), scale)


def _emit_block_tile(
    number_type: NumberType,
    walk: Callable[..., Iterator[Block]],
    e: Emitter,
    count: Value,
    x: Value,
    tile: Value,
    blocks: Value,
    groups: Value,
    _group_shift: Value,
    initial: Value,
    out: Value,
) -> None:
    """As `tiles.emit_quantized_tile`, for a type whose groups have a size of their own."""
    b = e.ir
    bits, record = ENCODINGS[number_type]
    is_fp4 = number_type == NumberType.MXFP4
    per_group = 1 if is_fp4 else SUPER_BLOCK // BLOCK
    add_block = _ADD_BLOCK[number_type]
    for block in walk(e, Codes(bits, is_fp4), count, x, tile, blocks, initial, out):
        group = e.at(groups, b.udiv(block.index, I64(per_group)), record.itemsize)
        upcoming = e.at(groups, block.index, record.itemsize // per_group)
        e.prefetch(e.at(upcoming, PREFETCH_BYTES // 2))
        add_block(e, block, group, b.urem(block.index, I64(per_group)))


def _add_q4_k_block(e: Emitter, block: Block, group: Value, place: Value) -> None:
    """`place` is the block's in its group."""
    b = e.ir
    products = block.products(None)
    scale = _both_levels(e, group, Q4_K_GROUP, "scale", place)
    minimum = _both_levels(e, group, Q4_K_GROUP, "minimum", place)
    for total, product, row in zip(block.sums, products, block.quads, strict=True):
        offset = b.fmul(minimum, _splat_at(e, row, MINUS_SUM_AT))
        weighted = e.fma(scale, b.sitofp(product, FLOATS), offset)
        b.store(e.fma(weighted, _splat_at(e, row, SCALE_AT), b.load(total)), total)


def _add_q6_k_block(e: Emitter, block: Block, group: Value, place: Value) -> None:
    b = e.ir
    for half, minus_sum_at in enumerate((FIRST_MINUS_SUM_AT, MINUS_SUM_AT)):
        products = block.products(half)
        index = b.add(b.mul(place, I64(2)), I64(half))
        scale = _both_levels(e, group, Q6_K_GROUP, "scale", index)
        _add_centered(e, block, products, scale, Q6_K_ZERO, minus_sum_at)


def _add_mxfp4_block(e: Emitter, block: Block, group: Value, _place: Value) -> None:
    b = e.ir
    products = block.products(None)
    exponent = b.shl(b.zext(e.load(_LANE_BYTES, group), INTS), constant(INTS, 23))
    scale = b.fmul(b.bitcast(exponent, FLOATS), constant(FLOATS, 0.5))
    _add_centered(e, block, products, scale, FP4_ZERO, MINUS_SUM_AT)


def _add_centered(
    e: Emitter, block: Block, products: list[Value], scale: Value, zero: int, minus_sum_at: int
) -> None:
    b = e.ir
    for total, product, row in zip(block.sums, products, block.quads, strict=True):
        minus_sum = _splat_at(e, row, minus_sum_at)
        exact = e.fma(constant(FLOATS, zero), minus_sum, b.sitofp(product, FLOATS))
        b.store(e.fma(exact, b.fmul(scale, _splat_at(e, row, SCALE_AT)), b.load(total)), total)


def _both_levels(e: Emitter, group: Value, record: Any, field: str, index: Value) -> Value:
    """A group's float16 times one of its bytes. The product is exact."""
    outer = e.load_float16(e.at(group, record.fields[field][1]))
    inner = e.load(_LANE_BYTES, e.at(e.at(group, record.fields[f"{field}s"][1]), index, LANES))
    # Signed or not: the unsigned ones are below 64.
    return e.ir.fmul(outer, e.ir.sitofp(e.ir.sext(inner, INTS), FLOATS))


def _splat_at(e: Emitter, row: Value, offset: int) -> Value:
    return e.splat(e.load(F32, e.at(row, offset)))


_ADD_BLOCK = {
    NumberType.Q4_K: _add_q4_k_block,
    NumberType.Q5_K: _add_q4_k_block,
    NumberType.Q6_K: _add_q6_k_block,
    NumberType.MXFP4: _add_mxfp4_block,
}


def integer_tile(number_type: NumberType, walk: Callable[..., Iterator[Block]]) -> Any:
    if number_type in _ADD_BLOCK:
        emit = partial(_emit_block_tile, number_type, walk)
    else:
        emit = partial(tiles.emit_quantized_tile, ENCODINGS[number_type].bits, walk)
    return tiles.compiled(number_type.name, emit, 4)


float8_tile = tiles.compiled("float8_tile", partial(_emit_float8_tile), 4)
