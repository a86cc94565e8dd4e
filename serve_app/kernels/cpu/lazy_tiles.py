"""Compiling each of `format_tiles` alone, when a matrix first needs it.

The kernels call it through its address, so a model waits only for the types that it has.
"""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from serve_app.kernels.cpu import format_tiles
from serve_app.kernels.cpu.emit import Emitter, Value, primitive
from serve_app.kernels.cpu.jit import kernel
from serve_app.kernels.cpu.number_types import NumberType
from serve_app.kernels.cpu.tiles import TILE_PARAMETERS


# Numba caches by function, so each type has its own. The parameters are a tile's.
def _float8(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    format_tiles.float8_tile(n, x, w, blocks, g, shift, y0, y)


def _int5(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    format_tiles.int5_tile(n, x, w, blocks, g, shift, y0, y)


def _q4_k(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    format_tiles.q4_k_tile(n, x, w, blocks, g, shift, y0, y)


def _q5_k(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    format_tiles.q5_k_tile(n, x, w, blocks, g, shift, y0, y)


def _q6_k(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    format_tiles.q6_k_tile(n, x, w, blocks, g, shift, y0, y)


def _mxfp4(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    format_tiles.mxfp4_tile(n, x, w, blocks, g, shift, y0, y)


_ENTRY_POINTS: dict[NumberType, Any] = {
    NumberType.FLOAT8: kernel(_float8),
    NumberType.INT5: kernel(_int5),
    NumberType.Q4_K: kernel(_q4_k),
    NumberType.Q5_K: kernel(_q5_k),
    NumberType.Q6_K: kernel(_q6_k),
    NumberType.MXFP4: kernel(_mxfp4),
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
