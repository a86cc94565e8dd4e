"""Turning a tile of a `PackedWeight` into floats, in registers.

No integer is converted, which a GPU does at a fraction of its rate. A code is put into the mantissa
of a power of two whose last bit counts 1, and that power is subtracted with the zero point.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.packed import TILE, PackedWeight

_ROWS = 32  # a program's
# Two halves of 1024.0 and of 128.0. As a constant it would cost an instruction more: one can
# mask and OR at once, but takes only one constant.
_POWERS = {torch.float16: 0x64006400, torch.bfloat16: 0x43004300, torch.float32: 0}


def weight_arguments(weight: PackedWeight, dtype: torch.dtype) -> dict[str, Any]:
    """What a kernel needs to call `load_tile`."""
    records = weight.scales
    if records is not None and records.shape[2] == 2:  # one number, so that one load gets both
        records = records.view(torch.int64 if dtype == torch.float32 else torch.int32)
    return {
        "codes": weight.codes,
        "records": records,
        "powers": _POWERS[dtype],
        "KIND": weight.kind,
        "ALL_ROWS": len(weight.codes),
        "COLUMNS": weight.columns,
        "GROUP": weight.group,
        "CENTER": weight.center,
    }


def unpack(weight: PackedWeight, first_row: int, out: Tensor) -> None:
    """Fill `out`, which is contiguous, with the rows from `first_row` on."""
    grid = triton.cdiv(len(out), _ROWS), triton.cdiv(weight.columns, TILE)
    arguments = weight_arguments(weight, out.dtype)
    with torch.cuda.device_of(out):
        _unpack[grid](out, first_row, len(out), **arguments, N=_ROWS, K=TILE)


@triton.jit(do_not_specialize=["first_row", "count", "powers"])
def _unpack(
    out, first_row, count, codes, records, powers,
    KIND: tl.constexpr, ALL_ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
    CENTER: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * N + tl.arange(0, N)
    tile = tl.program_id(1)
    weights = load_tile(
        codes, records, powers, first_row + row % count, tile, out.dtype.element_ty,
        KIND, ALL_ROWS, COLUMNS, GROUP, CENTER, N, K,
    )  # fmt: skip
    column = tile * K + tl.arange(0, K)[None, :]
    is_real = (row < count)[:, None] & (column < COLUMNS)
    tl.store(out + row.to(tl.int64)[:, None] * COLUMNS + column, weights, is_real)


@triton.jit
def load_tile(
    codes, records, powers, row, tile, FLOAT: tl.constexpr,
    KIND: tl.constexpr, ALL_ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
    CENTER: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """[N, K]: the weights of N rows, which must exist. Those past the last column are finite."""
    long_row = row.to(tl.int64)[:, None]
    if KIND == "int4" or KIND == "fp4":
        WORDS: tl.constexpr = (COLUMNS + K - 1) // K * 16
        words = tl.load(codes + long_row * WORDS + tile * 16 + tl.arange(0, 16)[None, :])
        shifts = 4 * tl.arange(0, 4)[None, :, None]
        stored = tl.reshape(words[:, None, :] >> shifts & 0x000F000F, [N, K // 2])
    else:
        column = tile * K + tl.arange(0, K)[None, :]
        is_real = (column < COLUMNS) | (COLUMNS % K == 0)
        stored = tl.load(codes + long_row * COLUMNS + column, is_real, 0)
    if KIND == "floats":
        weights = stored
    else:
        GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
        group = tile * K // GROUP + tl.arange(0, GROUPS)[None, :]
        if COLUMNS % K:
            group = tl.minimum(group, (COLUMNS - 1) // GROUP)
        record = tl.load(records + group * ALL_ROWS + row[:, None])[:, :, None]
        if KIND == "fp4" or KIND == "fp8":
            weights = _small_floats(stored, record, KIND, N, GROUPS, K)
        else:
            weights = _integers(stored, record, powers, FLOAT, KIND, CENTER, N, GROUPS, K)
        weights = tl.reshape(weights.to(FLOAT), [N, K])
    return weights


@triton.jit
def _integers(
    stored, record, powers, FLOAT: tl.constexpr, KIND: tl.constexpr, CENTER: tl.constexpr,
    N: tl.constexpr, GROUPS: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    BITS: tl.constexpr = FLOAT.primitive_bitwidth
    FIELD: tl.constexpr = tl.int16 if BITS == 16 else tl.int32
    scale = record.to(FIELD).to(FLOAT, bitcast=True)
    second = (record >> BITS).to(FIELD).to(FLOAT, bitcast=True)
    if KIND == "int4" and BITS == 16:  # two at a time
        raised = _halves(stored | powers).to(FLOAT, bitcast=True)
        power = tl.full([1, 1, 1], 1 << FLOAT.fp_mantissa_width, FLOAT)
    else:  # bfloat16's mantissa is too short for a byte
        if KIND == "int4":
            stored = _halves(stored)
        raised = (stored.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        power = tl.full([1, 1, 1], 1 << 23, tl.float32)
    raised = tl.reshape(raised, [N, GROUPS, K // GROUPS])
    if CENTER:
        weights = (raised - (power + CENTER)) * scale + second
    else:
        weights = (raised - (power + second)) * scale
    return weights


@triton.jit
def _small_floats(
    stored, scale, KIND: tl.constexpr, N: tl.constexpr, GROUPS: tl.constexpr, K: tl.constexpr
):
    """Their bits become a float16's, subnormals too. Its exponent has a larger bias."""
    if KIND == "fp4":
        bits = _halves((stored << 9 | stored << 12) & ~0x71FF71FF)
        scale *= 2.0**14
    else:
        bits = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        scale *= 2.0**8
    levels = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.reshape(levels, [N, GROUPS, K // GROUPS]) * scale


@triton.jit
def _halves(words):
    """The high half comes first, for which the compiler shuffles fewer bytes."""
    return tl.interleave((words >> 16).to(tl.int16), words.to(tl.int16))
