"""A Numba type for 16 float32 lanes, so that kernels are vectorised by how they are written.

Arithmetic operators work on two vectors; `splat` makes one from a number.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from serve_app.kernels.cpu.emit import (
    F32,
    FLOATS,
    HALVES,
    I8,
    I32,
    I64,
    INTS,
    LANES,
    Emitter,
    Value,
    constant,
    primitive,
)


class VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for 16 float32 lanes."""


VECTOR = VectorType("float32x16")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _define_operator(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    apply = primitive(VECTOR, VECTOR, VECTOR)(lambda e, a, b: getattr(e.ir, instruction)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == VECTOR else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@primitive(VECTOR, types.float32)
def splat(e: Emitter, number: Value) -> Value:
    return e.splat(number)


@primitive(VECTOR, types.Array, types.int64)
def load(e: Emitter, floats: Value, index: Value) -> Value:
    return e.load_float32(e.at(floats, index, 4))


@primitive(types.void, types.Array, types.int64, VECTOR)
def store(e: Emitter, floats: Value, index: Value, vector: Value) -> None:
    e.store(vector, e.at(floats, index, 4))


@primitive(VECTOR, types.Array, types.int64)
def gather(e: Emitter, floats: Value, indices: Value) -> Value:
    """The floats that the 16 int32 at address `indices` name."""
    vector = FLOATS(None)
    for lane in range(LANES):
        index = e.ir.zext(e.load(I32, e.at(indices, 4 * lane)), I64)
        vector = e.ir.insert_element(vector, e.load(F32, e.at(floats, index, 4)), I32(lane))
    return vector


@primitive(VECTOR, types.Array, types.int64)
def load_float16(e: Emitter, halves: Value, index: Value) -> Value:
    return e.load_float16(e.at(halves, index, 2))


@primitive(types.void, types.Array, types.int64, VECTOR)
def store_float16(e: Emitter, halves: Value, index: Value, vector: Value) -> None:
    """Round to nearest even, and saturate: an infinity in a cache would spread as NaN."""
    b = e.ir
    size = _smaller(e, e.call("llvm.fabs.v16f32", FLOATS, vector), constant(FLOATS, 65504))
    bits = b.bitcast(b.fmul(size, constant(FLOATS, 2.0**-112)), INTS)
    odd = b.and_(b.lshr(bits, constant(INTS, 13)), constant(INTS, 1))
    bits = b.lshr(b.add(bits, b.add(odd, constant(INTS, 0xFFF))), constant(INTS, 13))
    sign = b.and_(b.lshr(b.bitcast(vector, INTS), constant(INTS, 16)), constant(INTS, 0x8000))
    e.store(b.trunc(b.or_(bits, sign), HALVES), e.at(halves, index, 2))


@primitive(types.void, types.Array, types.int64, VECTOR)
def store_bfloat16(e: Emitter, halves: Value, index: Value, vector: Value) -> None:
    """Round to nearest even."""
    b = e.ir
    bits = b.bitcast(vector, INTS)
    odd = b.and_(b.lshr(bits, constant(INTS, 16)), constant(INTS, 1))
    bits = b.lshr(b.add(bits, b.add(odd, constant(INTS, 0x7FFF))), constant(INTS, 16))
    e.store(b.trunc(bits, HALVES), e.at(halves, index, 2))


@primitive(types.void, types.Array, types.int64, VECTOR, types.boolean)
def store_bytes(e: Emitter, array: Value, offset: Value, whole: Value, evens_first: Value) -> None:
    """Store whole numbers as bytes; `evens_first` orders each eight as 0 2 4 6 1 3 5 7."""
    plain = e.ir.trunc(e.ir.fptosi(whole, INTS), ir.VectorType(I8, LANES))
    order = [start + i for start in (0, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    e.store(e.ir.select(evens_first, e.pick(plain, order), plain), e.at(array, offset))


@primitive(types.void, types.Array, types.int64, VECTOR)
def store_two_shorts(e: Emitter, array: Value, offset: Value, whole: Value) -> None:
    """Store lanes 0 and 2 as int16."""
    e.store(e.pick(e.ir.trunc(e.ir.fptosi(whole, INTS), HALVES), [0, 2]), e.at(array, offset))


def _partners(e: Emitter, vector: Value, distance: int) -> Value:
    return e.pick(vector, [lane ^ distance for lane in range(LANES)])


def _add_partner(e: Emitter, vector: Value, distance: int) -> Value:
    return e.ir.fadd(vector, _partners(e, vector, distance))


@primitive(VECTOR, VECTOR)
def pair_sums(e: Emitter, vector: Value) -> Value:
    """Lanes 0 and 1 both get their sum, and so on."""
    return _add_partner(e, vector, 1)


@primitive(VECTOR, VECTOR)
def quad_sums(e: Emitter, vector: Value) -> Value:
    """Each lane gets the sum of every fourth lane, counting from itself."""
    return _add_partner(e, _add_partner(e, vector, 4), 8)


@primitive(VECTOR, VECTOR)
def quad_maxima(e: Emitter, vector: Value) -> Value:
    """Each lane gets the largest of every fourth lane, counting from itself."""
    for distance in (4, 8):
        vector = _larger(e, vector, _partners(e, vector, distance))
    return vector


def _larger(e: Emitter, a: Value, b: Value) -> Value:
    return e.ir.select(e.ir.fcmp_ordered(">", a, b), a, b)


def _smaller(e: Emitter, a: Value, b: Value) -> Value:
    return e.ir.select(e.ir.fcmp_ordered("<", a, b), a, b)


def _nearest(e: Emitter, vector: Value) -> Value:
    # Adding 1.5 * 2**23 pushes the fraction out, on processors with no rounding instruction too.
    magic = constant(FLOATS, 1.5 * 2**23)
    return e.ir.fsub(e.ir.fadd(vector, magic), magic)


maximum = primitive(VECTOR, VECTOR, VECTOR)(_larger)
minimum = primitive(VECTOR, VECTOR, VECTOR)(_smaller)
nearest = primitive(VECTOR, VECTOR)(_nearest)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(e: Emitter, a: Value, b: Value, c: Value) -> Value:
    """a * b + c"""
    return e.fma(a, b, c)


@primitive(VECTOR, VECTOR)
def magnitude(e: Emitter, vector: Value) -> Value:
    return e.call("llvm.fabs.v16f32", FLOATS, vector)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_less(e: Emitter, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    return e.ir.select(e.ir.fcmp_ordered("<", a, b), then, otherwise)


def _fold(e: Emitter, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while vector.type.count > 1:
        vector = combine(*e.split(vector, 2))
    return e.ir.extract_element(vector, I32(0))


@primitive(types.float32, VECTOR)
def lane_sum(e: Emitter, vector: Value) -> Value:
    return _fold(e, vector, e.ir.fadd)


@primitive(types.float32, VECTOR)
def lane_max(e: Emitter, vector: Value) -> Value:
    return _fold(e, vector, lambda a, b: _larger(e, a, b))


@primitive(VECTOR, VECTOR)
def exp(e: Emitter, x: Value) -> Value:
    """e**x within 3e-7 relative error; exactly 0 below -60, which keeps slow denormals away."""
    b = e.ir
    lowest = constant(FLOATS, -60)
    bounded = _smaller(e, _larger(e, x, lowest), constant(FLOATS, 88))
    twos = _nearest(e, b.fmul(bounded, constant(FLOATS, 1 / math.log(2))))
    rest = bounded
    for part in (0.693359375, math.log(2) - 0.693359375):  # the first product is exact
        rest = e.fma(twos, constant(FLOATS, -part), rest)
    series = constant(FLOATS, 1 / math.factorial(6))
    for power in range(5, -1, -1):
        series = e.fma(series, rest, constant(FLOATS, 1 / math.factorial(power)))
    exponent = b.shl(b.fptosi(twos, INTS), constant(INTS, 23))
    result = b.bitcast(b.add(b.bitcast(series, INTS), exponent), FLOATS)
    return b.select(b.fcmp_ordered("<", x, lowest), FLOATS(None), result)
