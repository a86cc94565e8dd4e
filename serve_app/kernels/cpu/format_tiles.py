"""The innermost loops for the number types that only some checkpoints have.

Each is compiled alone, when a matrix first needs it, and is called through its address. So a
model waits only for the types that it has.
"""

from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba import types

from serve_app.kernels.cpu import tiles
from serve_app.kernels.cpu.dot import (
    BLOCK,
    FIRST_MINUS_SUM_AT,
    MINUS_SUM_AT,
    SCALE_AT,
    block_bytes,
    block_products,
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
    primitive,
)
from serve_app.kernels.cpu.jit import kernel
from serve_app.kernels.cpu.number_types import (
    FLOAT8_GROUP,
    Q4_K_GROUP,
    Q6_K_GROUP,
    Q6_K_ZERO,
    SUPER_BLOCK,
    NumberType,
)
from serve_app.kernels.cpu.tiles import PREFETCH_BYTES, TILE_PARAMETERS

_BLOCKS = SUPER_BLOCK // BLOCK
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


def _emit_k_quant_tile(
    bits: int,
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
    b = e.ir
    record = Q6_K_GROUP if bits == 6 else Q4_K_GROUP
    add_block = _add_q6_k_block if bits == 6 else partial(_add_q4_k_block, bits)
    e.align_stack()
    for rows in e.each_case(count, range(1, e.isa.integer_rows + 1)):
        sums = tiles.start_sums(e, initial, rows)
        inputs = tiles.row_pointers(e, x, rows)
        with e.loop(blocks) as block:
            codes = e.at(tile, block, 64 * bits)
            group = e.at(groups, b.udiv(block, I64(_BLOCKS)), record.itemsize)
            for line in range(bits):
                e.prefetch(e.at(codes, PREFETCH_BYTES + 64 * line))
            ahead = e.at(groups, block, record.itemsize // _BLOCKS)
            e.prefetch(e.at(ahead, 2 * record.itemsize))
            quads = [e.at(row, block, block_bytes(e.isa, bits)) for row in inputs]
            add_block(e, sums, quads, codes, group, b.urem(block, I64(_BLOCKS)))
        tiles.store_sums(e, sums, out)


def _add_q4_k_block(
    bits: int,
    e: Emitter,
    sums: list[Value],
    quads: list[Value],
    codes: Value,
    group: Value,
    block: Value,
) -> None:
    b = e.ir
    products = block_products(e, bits, codes, quads)
    scale = _both_levels(e, group, Q4_K_GROUP, "scale", block)
    minimum = _both_levels(e, group, Q4_K_GROUP, "minimum", block)
    for total, product, row in zip(sums, products, quads, strict=True):
        offset = b.fmul(minimum, _splat_at(e, row, MINUS_SUM_AT))
        weighted = e.fma(scale, b.sitofp(product, FLOATS), offset)
        b.store(e.fma(weighted, _splat_at(e, row, SCALE_AT), b.load(total)), total)


def _add_q6_k_block(
    e: Emitter, sums: list[Value], quads: list[Value], codes: Value, group: Value, block: Value
) -> None:
    b = e.ir
    for half, minus_sum_at in enumerate((FIRST_MINUS_SUM_AT, MINUS_SUM_AT)):
        products = block_products(e, 6, codes, quads, half)
        index = b.add(b.mul(block, I64(2)), I64(half))
        scale = _both_levels(e, group, Q6_K_GROUP, "scale", index)
        for total, product, row in zip(sums, products, quads, strict=True):
            minus_sum = _splat_at(e, row, minus_sum_at)
            exact = e.fma(constant(FLOATS, Q6_K_ZERO), minus_sum, b.sitofp(product, FLOATS))
            both_scales = b.fmul(scale, _splat_at(e, row, SCALE_AT))
            b.store(e.fma(exact, both_scales, b.load(total)), total)


def _both_levels(e: Emitter, group: Value, record: Any, field: str, index: Value) -> Value:
    """A group's float16 times one of its bytes. The product is exact."""
    outer = e.load_float16(e.at(group, record.fields[field][1]))
    inner = e.load(_LANE_BYTES, e.at(e.at(group, record.fields[f"{field}s"][1]), index, LANES))
    # Signed or not: the unsigned ones are below 64.
    return e.ir.fmul(outer, e.ir.sitofp(e.ir.sext(inner, INTS), FLOATS))


def _splat_at(e: Emitter, row: Value, offset: int) -> Value:
    return e.splat(e.load(F32, e.at(row, offset)))


_float8_tile = tiles.compiled("float8_tile", partial(_emit_float8_tile), 4)
_int5_tile = tiles.compiled("int5_tile", partial(tiles.emit_quantized_tile, 5), 4)
_q4_k_tile = tiles.compiled("q4_k_tile", partial(_emit_k_quant_tile, 4), 4)
_q5_k_tile = tiles.compiled("q5_k_tile", partial(_emit_k_quant_tile, 5), 4)
_q6_k_tile = tiles.compiled("q6_k_tile", partial(_emit_k_quant_tile, 6), 4)


# Numba caches by function, so each type has its own. The parameters are a tile's.
def _float8(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    _float8_tile(n, x, w, blocks, g, shift, y0, y)


def _int5(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    _int5_tile(n, x, w, blocks, g, shift, y0, y)


def _q4_k(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    _q4_k_tile(n, x, w, blocks, g, shift, y0, y)


def _q5_k(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    _q5_k_tile(n, x, w, blocks, g, shift, y0, y)


def _q6_k(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    _q6_k_tile(n, x, w, blocks, g, shift, y0, y)


_ENTRY_POINTS: dict[NumberType, Any] = {
    NumberType.FLOAT8: kernel(_float8),
    NumberType.INT5: kernel(_int5),
    NumberType.Q4_K: kernel(_q4_k),
    NumberType.Q5_K: kernel(_q5_k),
    NumberType.Q6_K: kernel(_q6_k),
}


@cache
def tile_address(number_type: NumberType) -> int:
    """For `call_tile`. It is 0 for the types whose loops are a part of `linear.multiply`."""
    if number_type not in _ENTRY_POINTS:
        return 0
    entry_point = _ENTRY_POINTS[number_type]
    entry_point.compile(TILE_PARAMETERS)
    return int(types.CompileResultWAP(entry_point.overloads[TILE_PARAMETERS]).address)


@primitive(types.void, types.int64, types.Tuple(TILE_PARAMETERS))
def call_tile(e: Emitter, address: Value, arguments: Value) -> None:
    values = [e.ir.extract_value(arguments, index) for index in range(len(TILE_PARAMETERS))]
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    e.ir.call(e.ir.inttoptr(address, kind.as_pointer()), values)
