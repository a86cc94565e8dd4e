"""The one step that differs between processors: exact sums of byte products.

A line is 64 bytes of weight codes, four bytes for each of 16 output rows. A quad is four
signed activation bytes. Their product adds four byte products to each of 16 lanes.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import islice
from typing import NamedTuple

from llvmlite import ir

from serve_app.kernels.cpu.emit import BYTES, I8, I16, I32, INTS, SHORTS, Emitter, Value, constant
from serve_app.kernels.cpu.isa import InstructionSet

# A block of activations: 32 int8, then two float32: their scale, and minus their sum. Where
# `sums_in_shorts`, four int16 follow, at which the sums start, and four that multiply them. Codes
# of 6 bits have a scale for each half of a block, so there the sum is the second half's, and the
# first half's follows.
BLOCK = 32
SCALE_AT = BLOCK
MINUS_SUM_AT = BLOCK + 4
STARTS_AT = FIRST_MINUS_SUM_AT = BLOCK + 8
MULTIPLIERS_AT = BLOCK + 16

FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice each code's value
FP4_ZERO = 12  # added to them, since a line's bytes have no sign


class Codes(NamedTuple):
    """What a tile stores of each weight."""

    bits: int
    is_fp4: bool = False  # a code then stands for its level plus `FP4_ZERO`, which takes 5 bits


def sums_in_shorts(isa: InstructionSet, bits: int) -> bool:
    """Whether activations must keep to the limits that `_products_by_pairs` explains."""
    return bits == 8 and isa.byte_product == "pairs"


def block_bytes(isa: InstructionSet, bits: int) -> int:
    if sums_in_shorts(isa, bits):
        return MULTIPLIERS_AT + 8
    return STARTS_AT + 8 * (bits == 6)


def code_shift(e: Emitter, bits: int) -> int:
    """What `block_products` subtracts from each code."""
    return 128 if bits == 8 and e.isa.byte_product in ("sdot", "pairs") else 0


def block_products(
    e: Emitter, codes: Codes, unpacked: Iterable[Value], rows: list[Value], half: int | None = None
) -> list[Value]:
    """For each row of activations, its 16 int32 products with a block's `unpacked_lines`.

    Or, with fewer than 8 bits, with one `half` of the block.
    """
    lines = iter(unpacked)
    bits = 5 if codes.is_fp4 else codes.bits
    if half is None:
        return _line_products(e, bits, lines, 8, rows)
    quads = [e.at(row, half * BLOCK // 2) for row in rows]
    return _line_products(e, bits, islice(lines, 4 * half, 4 * half + 4), 4, quads)


def unpacked_lines(e: Emitter, codes: Codes, stored: Value) -> Iterator[Value]:
    """A block's eight lines, with a byte for each weight."""
    lines = _lines(e, codes.bits, stored)
    return (_fp4_levels(e, line) for line in lines) if codes.is_fp4 else lines


def _fp4_levels(e: Emitter, line: Value) -> Value:
    b = e.ir
    if e.isa.byte_product in ("vnni", "pairs"):
        table = BYTES([level + FP4_ZERO for level in FP4_LEVELS] * 4)
        wide = e.isa.register_bits == 512
        name = "llvm.x86.avx512.pshuf.b.512" if wide else "llvm.x86.avx2.pshuf.b"
        return _native(e, name, I8, table, line)
    size = index = b.and_(line, constant(BYTES, 7))
    for slope in (2, 4):  # the steps double at the level 4, and again at 8
        steeper = b.sub(b.mul(index, constant(BYTES, slope)), constant(BYTES, slope * slope))
        size = b.select(b.icmp_signed(">", steeper, size), steeper, size)
    is_negative = b.icmp_signed(">", line, constant(BYTES, 7))
    zero = constant(BYTES, FP4_ZERO)
    return b.select(is_negative, b.sub(zero, size), b.add(zero, size))


def _line_products(
    e: Emitter, bits: int, lines: Iterator[Value], count: int, rows: list[Value]
) -> list[Value]:
    if e.isa.byte_product == "pairs":
        return _products_by_pairs(e, bits, lines, count, rows)
    adders = {"vnni": _add_vnni, "sdot": _add_sdot, "portable": _add_portable}
    add: Callable[..., Value] = adders[e.isa.byte_product]
    if len(rows) > e.isa.integer_rows:
        add = partial(_add_pinned, add)
    if shift := code_shift(e, bits):  # Arm multiplies signed bytes only
        lines = (e.ir.xor(line, constant(BYTES, shift)) for line in lines)
    return _accumulate(e, add, [INTS(None)] * len(rows), lines, rows)


def _lines(e: Emitter, bits: int, codes: Value) -> Iterator[Value]:
    if bits in (5, 6):
        for index, low in enumerate(_lines(e, 4, codes)):
            yield e.ir.or_(low, _high_bits(e, bits - 4, e.at(codes, 64 * 4), index))
        return
    for index in range(bits):
        line = e.load(BYTES, e.at(codes, 64 * index))
        yield from (_nibble(e, line, 0), _nibble(e, line, 4)) if bits == 4 else (line,)


def _high_bits(e: Emitter, width: int, words: Value, index: int) -> Value:
    """Those of line `index`, moved above its nibbles. Each byte has them for several lines."""
    word, at = divmod(index * width, 8)
    stored = e.load(SHORTS, e.at(words, 64 * word))
    shift = e.ir.shl if at < 4 else e.ir.lshr
    moved = e.ir.bitcast(shift(stored, constant(SHORTS, abs(at - 4))), BYTES)
    return e.ir.and_(moved, constant(BYTES, (1 << width) - 1 << 4))


def _nibble(e: Emitter, line: Value, shift: int) -> Value:
    shifted = e.ir.lshr(e.ir.bitcast(line, SHORTS), constant(SHORTS, shift))
    return e.ir.and_(e.ir.bitcast(shifted, BYTES), constant(BYTES, 15))


def _accumulate(
    e: Emitter,
    add: Callable[..., Value],
    totals: list[Value],
    lines: Iterator[Value],
    rows: list[Value],
) -> list[Value]:
    for index, line in enumerate(lines):
        for r, row in enumerate(rows):
            quad = e.splat(e.load(I32, e.at(row, 4 * index)))
            totals[r] = add(e, totals[r], line, e.ir.bitcast(quad, BYTES))
    return totals


def _native(e: Emitter, name: str, element: Value, *args: Value) -> Value:
    """Call an intrinsic that takes one register at a time."""
    result = ir.VectorType(element, e.isa.register_bits // element.width)
    parts = zip(*(e.split(arg, 512 // e.isa.register_bits) for arg in args), strict=True)
    return e.join([e.call(name, result, *part) for part in parts])


def _pinned(e: Emitter, vector: Value) -> Value:
    """The same value, but computed here: LLVM would reorder the sums and run out of registers."""
    parts = e.split(vector, 512 // e.isa.register_bits)
    kind = ir.FunctionType(parts[0].type, [parts[0].type])
    return e.join([e.ir.asm(kind, "", "=v,0", [part], True) for part in parts])


def _add_pinned(add: Callable[..., Value], e: Emitter, *operands: Value) -> Value:
    return _pinned(e, add(e, *operands))


def _add_vnni(e: Emitter, total: Value, line: Value, quad: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{e.isa.register_bits}"
    return _native(e, name, I32, total, e.ir.bitcast(line, INTS), e.ir.bitcast(quad, INTS))


def _add_sdot(e: Emitter, total: Value, line: Value, quad: Value) -> Value:
    return _native(e, "llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, line, quad)


def _add_portable(e: Emitter, total: Value, line: Value, quad: Value) -> Value:
    b = e.ir
    eight = constant(SHORTS, 8)
    sixteen = constant(INTS, 16)
    line = b.bitcast(line, SHORTS)
    quad = b.bitcast(quad, SHORTS)
    even = b.mul(b.and_(line, constant(SHORTS, 255)), b.ashr(b.shl(quad, eight), eight))
    odd = b.mul(b.lshr(line, eight), b.ashr(quad, eight))
    for pair in (b.bitcast(even, INTS), b.bitcast(odd, INTS)):
        total = b.add(total, b.add(b.ashr(b.shl(pair, sixteen), sixteen), b.ashr(pair, sixteen)))
    return total


def _products_by_pairs(
    e: Emitter, bits: int, lines: Iterator[Value], count: int, rows: list[Value]
) -> list[Value]:
    """x86 without VNNI multiplies pairs of bytes into 16 bits, and widening those is dear.

    With 4-bit codes a whole block fits: 16 * 15 * 127 < 2**15. With 5 bits half of it does, and
    with 6 a quarter. With 8-bit codes half a block fits, since its activations are scaled so that
    - the two of a pair add up to at most 128 in size, and their products cannot saturate;
    - the eight that meet in one sum add up to at most 255 in size. The sum starts at -128 times
      their total and wraps freely, so it ends as the product with `code - 128`, which fits.
    That is coarse, so those eight have a multiplier of their own, which widening applies for free.
    """
    wide = e.isa.register_bits == 512
    multiply_bytes = "llvm.x86.avx512.pmaddubs.w.512" if wide else "llvm.x86.avx2.pmadd.ub.sw"
    multiply_shorts = "llvm.x86.avx512.pmaddw.d.512" if wide else "llvm.x86.avx2.pmadd.wd"

    def add(e: Emitter, total: Value, line: Value, quad: Value) -> Value:
        return _pinned(e, e.ir.add(total, _native(e, multiply_bytes, I16, line, quad)))

    def two_shorts(row: Value, offset: int) -> Value:
        return e.ir.bitcast(e.splat(e.load(I32, e.at(row, offset))), SHORTS)

    def widened(total: Value, row: Value, first: int) -> Value:
        factors = two_shorts(row, MULTIPLIERS_AT + first) if bits == 8 else constant(SHORTS, 1)
        return _native(e, multiply_shorts, I32, factors, total)

    fitting = {4: 8, 5: 4, 6: 2, 8: 4}[bits]  # lines
    parts = []
    for first in range(0, count, fitting):
        totals = [SHORTS(None)] * len(rows)
        if bits == 8:
            totals = [two_shorts(row, STARTS_AT + first) for row in rows]
        quads = [e.at(row, 4 * first) for row in rows]
        totals = _accumulate(e, add, totals, islice(lines, fitting), quads)
        parts.append([widened(total, row, first) for total, row in zip(totals, rows, strict=True)])
    return [reduce(e.ir.add, sums) for sums in zip(*parts, strict=True)]
