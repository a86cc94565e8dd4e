"""Compiling a tile's loop alone, when a matrix first needs it.

The kernels call it through its address, so a model waits only for the types that it has.
"""

from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from serve_app.kernels.cpu import amx, bfloat16, format_tiles, tiles
from serve_app.kernels.cpu.emit import Emitter, Value, primitive
from serve_app.kernels.cpu.isa import HOST
from serve_app.kernels.cpu.jit import kernel
from serve_app.kernels.cpu.number_types import NumberType
from serve_app.kernels.cpu.tiles import TILE_PARAMETERS

_tile: Any = None  # each copy of `_entry_point` has its own
_compiled: list[Any] = []  # which keeps their code in memory


class TileCode(NamedTuple):
    """How `linear.multiply` computes a number type. An address is 0 where there is no such loop."""

    rows: int  # the most that the usual loop takes
    address: int = 0  # of the usual loop, unless that is a part of `multiply`
    wide_rows: int = 0  # a quicker loop takes multiples of these, and gives the same results
    wide_address: int = 0


@cache
def tile_code(number_type: NumberType) -> TileCode:
    name = number_type.name
    if number_type == NumberType.BFLOAT16_PAIRS:
        if amx.is_usable():
            return TileCode(bfloat16.AMX_ROWS, _compile(f"{name}_amx", bfloat16.amx_tile))
        return TileCode(bfloat16.VECTOR_ROWS, _compile(name, bfloat16.vector_tile))
    if number_type == NumberType.FLOAT8:
        return TileCode(HOST.float_rows, _compile(name, format_tiles.float8_tile))
    if number_type < NumberType.INT8:
        return TileCode(HOST.float_rows)
    usual = 0
    if number_type not in (NumberType.INT8, NumberType.INT4):
        usual = _compile(name, format_tiles.integer_tile(number_type, tiles.each_block))
    return TileCode(HOST.integer_rows, usual, *_wide_loop(number_type))


def _wide_loop(number_type: NumberType) -> tuple[int, int]:
    name = number_type.name
    if number_type != NumberType.Q6_K and amx.is_usable():  # it has a scale for half a block
        tile = format_tiles.integer_tile(number_type, amx.each_block)
        return amx.ROWS, _compile(f"{name}_amx", tile)
    if HOST.wide_rows:
        tile = format_tiles.integer_tile(number_type, tiles.each_wide_block)
        return HOST.wide_rows, _compile(f"{name}_wide", tile)
    return 0, 0


def _compile(name: str, tile: Any) -> int:
    # Numba caches by a function's name, and only one whose callees are globals.
    entry_point: Any = FunctionType(_entry_point.__code__, globals() | {"_tile": tile}, name)
    entry_point.__qualname__ = name
    entry_point = kernel(entry_point)
    entry_point.compile(TILE_PARAMETERS)
    _compiled.append(entry_point)
    return int(types.CompileResultWAP(entry_point.overloads[TILE_PARAMETERS]).address)


def _entry_point(n: Any, x: Any, w: Any, blocks: Any, g: Any, shift: Any, y0: Any, y: Any) -> None:
    _tile(n, x, w, blocks, g, shift, y0, y)


@primitive(types.void, types.int64, types.Tuple(TILE_PARAMETERS))
def call_tile(e: Emitter, address: Value, arguments: Value) -> None:
    values = [e.ir.extract_value(arguments, index) for index in range(len(TILE_PARAMETERS))]
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    e.ir.call(e.ir.inttoptr(address, kind.as_pointer()), values)
