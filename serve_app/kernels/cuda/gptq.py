"""A matrix product on 4-bit or 8-bit weights, which are unpacked only in registers.

Few rows make too few programs to fill a GPU, so the columns are cut into parts. A second kernel
adds the parts in a fixed order, which atomic additions would not keep.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.reference import PackedWeight

_ENOUGH_PROGRAMS = 512
_MAX_PARTS = 8
_OUTPUTS = 64  # a program's
_SUMS = 1024  # a program's, in the second kernel


def multiply(x: Tensor, weight: PackedWeight, bias: Tensor) -> Tensor:
    x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
    rows, columns = x.shape
    outputs = len(bias)
    out = x.new_empty(rows, outputs)
    if not rows:
        return out
    few = rows <= 16
    # A tile's columns share one scale, which can then be applied after the product.
    tile_rows = 16 if few else 64
    tile_columns = min(weight.group, 128 if few else 64)
    grid = triton.cdiv(rows, tile_rows), triton.cdiv(outputs, _OUTPUTS)
    tiles = triton.cdiv(columns, tile_columns)
    # Not by the row count, so that a layer has two variants to compile, both checked at load.
    parts = max(1, min(_MAX_PARTS, tiles, _ENOUGH_PROGRAMS // grid[1] // (1 if few else 4)))
    products = x.new_empty((parts, rows, outputs), dtype=torch.float32)
    with torch.cuda.device_of(x):
        _multiply_part[*grid, parts](
            x, weight.words, weight.scales, weight.zeros, products, rows,
            COLUMNS=columns, OUTPUTS=outputs, BITS=weight.bits, GROUP=weight.group,
            TILES=triton.cdiv(tiles, parts), M=tile_rows, K=tile_columns, N=_OUTPUTS,
        )  # fmt: skip
        _add_parts[(triton.cdiv(out.numel(), _SUMS),)](
            products, bias, out, out.numel(), OUTPUTS=outputs, PARTS=parts, SUMS=_SUMS
        )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply_part(
    x, words, scales, zeros, products, rows,
    COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    TILES: tl.constexpr, M: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    PER_WORD: tl.constexpr = 32 // BITS
    row = tl.program_id(0) * M + tl.arange(0, M)
    output = tl.program_id(1) * N + tl.arange(0, N)
    part = tl.program_id(2)
    shifts = tl.arange(0, PER_WORD) * BITS
    real_row = (row < rows)[:, None]
    real_output = (output < OUTPUTS)[None, :]
    total = tl.zeros([M, N], tl.float32)
    for tile in range(TILES):
        first = (part * TILES + tile) * K
        column = (first + tl.arange(0, K))[None, :]
        inputs = tl.load(x + row[:, None] * COLUMNS + column, real_row & (column < COLUMNS), 0.0)
        word = (first // PER_WORD + tl.arange(0, K // PER_WORD))[:, None]
        stored = (word < COLUMNS // PER_WORD) & real_output
        packed = tl.load(words + word * OUTPUTS + output[None, :], stored, 0)
        codes = (packed[:, None, :] >> shifts[None, :, None]) & ((1 << BITS) - 1)
        group = tl.minimum(first, COLUMNS - 1) // GROUP * OUTPUTS + output[None, :]
        # Whole numbers below 256, which are exact in bfloat16 too.
        levels = tl.reshape(codes, [K, N]) - tl.load(zeros + group, real_output, 0).to(tl.int32)
        product = tl.dot(inputs, levels.to(tl.float32).to(inputs.dtype), input_precision="ieee")
        total += product * tl.load(scales + group, real_output, 0.0).to(tl.float32)
    place = (part * rows + row[:, None]).to(tl.int64) * OUTPUTS + output[None, :]
    tl.store(products + place, total, real_row & real_output)


@triton.jit(do_not_specialize=["count"])
def _add_parts(
    products, bias, out, count, OUTPUTS: tl.constexpr, PARTS: tl.constexpr, SUMS: tl.constexpr
):
    place = tl.program_id(0).to(tl.int64) * SUMS + tl.arange(0, SUMS)
    total = tl.load(bias + place % OUTPUTS).to(tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(products + part * count + place, place < count, 0.0)
    tl.store(out + place, total.to(out.dtype.element_ty), place < count)
