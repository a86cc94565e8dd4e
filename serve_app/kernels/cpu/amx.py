"""Intel's AMX, which multiplies 16 rows of activations by a tile's block in one instruction.

Its integer products are exact, and the sums that follow them are those of `tiles.py`. So a row's
result is the same whether it is one of 16 here or alone there.
"""

import ctypes
import sys
from collections.abc import Iterator, Mapping
from functools import cache, partial

from llvmlite import binding, ir
from numba.core import cgutils

from serve_app.kernels.cpu import tiles
from serve_app.kernels.cpu.dot import BLOCK, Codes, block_bytes, unpacked_lines
from serve_app.kernels.cpu.emit import I8, I16, I64, INTS, Emitter, Value
from serve_app.kernels.cpu.isa import HOST
from serve_app.kernels.cpu.tiles import Block

ROWS = 16  # of a register
LINE = 64  # bytes of each

_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18
# How many blocks ahead of the sums each stage works, so that none waits for the one before.
_STORE_AHEAD = 1
_MULTIPLY_AHEAD = 2
_UNPACK_AHEAD = 4
_PRODUCTS, _QUADS, _LINES = 0, 2, 4  # the first of two registers for each
_RING = 4  # blocks whose lines, and whose products, are kept

binding.initialize_native_asmparser()  # for instructions that are written as text


@cache
def is_usable() -> bool:
    """Linux lets a process use AMX only once it has asked."""
    if not (HOST.has_amx and sys.platform == "linux"):
        return False
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0)


def run(e: Emitter, instruction: str, *operands: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    e.ir.asm(kind, instruction, ",".join(["r"] * len(operands) + ["~{memory}"]), operands, True)


def configure(e: Emitter, shapes: Mapping[int, tuple[Value, int]]) -> None:
    """Give each register its rows, and the bytes of each. `release` must follow."""
    config = _buffer(e, LINE)
    e.store(ir.VectorType(I8, LINE)([1] + [0] * (LINE - 1)), e.at(config))
    for register, (rows, width) in shapes.items():
        e.store(I16(width), e.at(config, 16 + 2 * register))
        e.store(e.ir.trunc(rows, I8), e.at(config, 48 + register))
    run(e, "ldtilecfg ($0)", config)


def release(e: Emitter) -> None:
    run(e, "tilerelease")


def load(e: Emitter, register: int, start: Value, stride: Value) -> None:
    run(e, f"tileloadd ($0,$1), %tmm{register}", start, stride)


def store(e: Emitter, register: int, start: Value, stride: Value) -> None:
    run(e, f"tilestored %tmm{register}, ($0,$1)", start, stride)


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
    """As `tiles.each_block`, for a multiple of 16 rows."""
    b = e.ir
    e.align_stack()
    pipeline = _Pipeline(e, codes, tile, blocks)
    for sums, own_x in tiles.each_group(e, ROWS, count, x, initial, out):
        inputs = tiles.row_pointers(e, own_x, ROWS)
        with e.loop(I64(_UNPACK_AHEAD)) as lead:
            pipeline.advance(own_x, b.sub(lead, I64(_UNPACK_AHEAD)))
        with e.loop(blocks) as index:
            pipeline.advance(own_x, index)
            quads = [e.at(row, index, block_bytes(e.isa, codes.bits)) for row in inputs]
            yield Block(index, sums, quads, partial(pipeline.products, index))
    release(e)


class _Pipeline:
    """Takes each block's codes through AMX to products in memory.

    Odd and even blocks have registers of their own, since the processor does not rename them.
    """

    def __init__(self, e: Emitter, codes: Codes, tile: Value, blocks: Value) -> None:
        self._e = e
        self._codes = codes
        self._tile = tile
        self._blocks = blocks
        self._lines = _buffer(e, _RING * 8 * LINE)
        self._products = _buffer(e, _RING * ROWS * LINE)
        shapes = {_PRODUCTS: (ROWS, LINE), _QUADS: (ROWS, BLOCK), _LINES: (8, LINE)}
        pairs = [(first + parity, shape) for first, shape in shapes.items() for parity in (0, 1)]
        configure(e, {register: (I64(rows), width) for register, (rows, width) in pairs})

    def advance(self, x: Value, index: Value) -> None:
        """Do each stage's next block, while the sums take the block at `index`."""
        e = self._e
        for block in self._ahead(index, _STORE_AHEAD):
            for parity in self._each_parity(block):
                store(e, _PRODUCTS + parity, self._products_of(block), I64(LINE))
        for block in self._ahead(index, _MULTIPLY_AHEAD):
            quads = e.at(e.ir.extract_value(x, 0), block, block_bytes(e.isa, self._codes.bits))
            for parity in self._each_parity(block):
                result, left, right = (first + parity for first in (_PRODUCTS, _QUADS, _LINES))
                load(e, left, quads, e.ir.extract_value(x, 1))
                load(e, right, self._lines_of(block), I64(LINE))
                run(e, f"tilezero %tmm{result}")
                run(e, f"tdpbsud %tmm{right}, %tmm{left}, %tmm{result}")
        for block in self._ahead(index, _UNPACK_AHEAD):
            stored = e.at(self._tile, block, LINE * self._codes.bits)
            tiles.prefetch_codes(e, self._codes, stored)
            if self._codes.bits < 8:
                for number, line in enumerate(unpacked_lines(e, self._codes, stored)):
                    e.store(line, e.at(self._lines_of(block), number * LINE))

    def products(self, index: Value, half: int | None) -> list[Value]:
        assert half is None  # products of half a block are no quicker here than with VNNI
        e = self._e
        start = self._products_of(index)
        return [e.load(INTS, e.at(start, row * LINE)) for row in range(ROWS)]

    def _ahead(self, index: Value, distance: int) -> Iterator[Value]:
        """Emits the caller's loop body for that block, if there is one."""
        b = self._e.ir
        block = b.add(index, I64(distance))
        with b.if_then(b.icmp_unsigned("<", block, self._blocks), likely=True):
            yield block

    def _each_parity(self, block: Value) -> Iterator[int]:
        return self._e.each_case(self._e.ir.and_(block, I64(1)), range(2))

    def _lines_of(self, block: Value) -> Value:
        if self._codes.bits == 8:
            return self._e.at(self._tile, block, 8 * LINE)
        return self._e.at(self._lines, self._e.ir.and_(block, I64(_RING - 1)), 8 * LINE)

    def _products_of(self, block: Value) -> Value:
        return self._e.at(self._products, self._e.ir.and_(block, I64(_RING - 1)), ROWS * LINE)


def _buffer(e: Emitter, size: int) -> Value:
    slot = cgutils.alloca_once(e.ir, ir.ArrayType(I8, size))
    slot.align = LINE
    return e.ir.ptrtoint(slot, I64)
