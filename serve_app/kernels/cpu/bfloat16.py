"""Products of bfloat16 by bfloat16, summed in float32, on processors that have them.

A tile is [columns / 2, 16 rows, 2 columns], which is how both kinds of instruction take it. They
round differently, so a processor uses one of them for any number of rows.
"""

from functools import partial

from llvmlite import ir

from serve_app.kernels.cpu import amx, tiles
from serve_app.kernels.cpu.dot import BLOCK
from serve_app.kernels.cpu.emit import FLOATS, I32, I64, INTS, LANES, Emitter, Value
from serve_app.kernels.cpu.tiles import PREFETCH_BYTES

# The rows that share one load of the weights. Memory idles while further rows pass over a tile.
VECTOR_ROWS = 16
AMX_ROWS = 2 * amx.ROWS

_BLOCK_BYTES = 2 * BLOCK * LANES
_WEIGHTS = 4  # a register. The sums are in 0 and 1, and their activations in 2 and 3


def _emit_vector_tile(
    e: Emitter,
    count: Value,
    x: Value,
    tile: Value,
    blocks: Value,
    _groups: Value,
    _group_shift: Value,
    initial: Value,
    out: Value,
) -> None:
    b = e.ir
    kind = ir.FunctionType(FLOATS, [FLOATS, INTS, INTS])  # llvmlite has no type for bfloat16
    for rows in e.each_case(count, range(1, VECTOR_ROWS + 1)):
        sums = tiles.start_sums(e, initial, rows)
        inputs = tiles.row_pointers(e, x, rows)
        with e.loop(b.mul(blocks, I64(BLOCK // 2))) as pair:
            line = e.at(tile, pair, amx.LINE)
            e.prefetch(e.at(line, PREFETCH_BYTES))
            weights = e.load(INTS, line)
            for total, row in zip(sums, inputs, strict=True):
                operands = [b.load(total), weights, e.splat(e.load(I32, e.at(row, pair, 4)))]
                b.store(b.asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", operands, False), total)
        tiles.store_sums(e, sums, out)


def _emit_amx_tile(
    e: Emitter,
    count: Value,
    x: Value,
    tile: Value,
    blocks: Value,
    _groups: Value,
    _group_shift: Value,
    initial: Value,
    out: Value,
) -> None:
    b = e.ir

    def rows_of(operand: Value, part: int) -> tuple[Value, Value]:
        own = tiles.rows_from(e, operand, I64(part * amx.ROWS))
        return b.extract_value(own, 0), b.extract_value(own, 1)

    for parts in e.each_case(b.udiv(b.add(count, I64(amx.ROWS - 1)), I64(amx.ROWS)), range(1, 3)):
        heights = [count] if parts == 1 else [I64(amx.ROWS), b.sub(count, I64(amx.ROWS))]
        shapes = {_WEIGHTS: (I64(BLOCK // 2), amx.LINE)}
        for part, height in enumerate(heights):
            shapes[part] = shapes[2 + part] = height, amx.LINE
        amx.configure(e, shapes)
        for part in range(parts):
            amx.load(e, part, *rows_of(initial, part))
        with e.loop(blocks) as block:
            weights = e.at(tile, block, _BLOCK_BYTES)
            for offset in range(0, _BLOCK_BYTES, amx.LINE):
                e.prefetch(e.at(weights, PREFETCH_BYTES + offset))
            amx.load(e, _WEIGHTS, weights, I64(amx.LINE))
            for part in range(parts):
                start, stride = rows_of(x, part)
                amx.load(e, 2 + part, e.at(start, block, 2 * BLOCK), stride)
                amx.run(e, f"tdpbf16ps %tmm{_WEIGHTS}, %tmm{2 + part}, %tmm{part}")
        for part in range(parts):
            amx.store(e, part, *rows_of(out, part))
        amx.release(e)


vector_tile = tiles.compiled("bfloat16_vector_tile", partial(_emit_vector_tile), 4)
amx_tile = tiles.compiled("bfloat16_amx_tile", partial(_emit_amx_tile), 4)
