"""Matrix products by weights that are unpacked only in registers, in one launch.

The weights are the left operand, so they go from registers into the tensor cores. Few rows make
too few programs to fill a GPU, so the columns are cut into parts. The program that finishes last
adds the parts in a fixed order, which atomic additions would not keep.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.cuda.unpacking import load_tile, unpack, weight_arguments
from serve_app.kernels.packed import TILE, Choices, PackedWeight

FEW_ROWS = 16  # the shortest tile of a tensor core
MANY_ROWS = 256  # beyond these, unpacking once for cuBLAS is less work than once for each tile
_TALL_TILE = 64
_ENOUGH_PROGRAMS = 256
_MAX_PARTS = 8
_SCRATCH = 1 << 26  # weights
_CHOICES_AT_ONCE = 1024


def multiply(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
    rows = len(x)
    if rows > FEW_ROWS and weight.order is not None:
        # Every program would gather all these rows again.
        x = x.index_select(1, weight.order[0])
        weight = weight._replace(inputs=weight.columns, order=None)
    if rows > MANY_ROWS:
        _multiply_through_scratch(x, weight, out)
    elif rows:
        height = _tile_height(x, rows)
        _launch(x, weight, out, height, triton.cdiv(rows, height))


def multiply_chosen(
    x: Tensor, weight: PackedWeight, out: Tensor, choices: Choices, adds: bool = False
) -> None:
    """A matrix that no row chose is not read."""
    rows = len(out)
    if rows:
        height = _tile_height(x, triton.cdiv(rows, weight.matrices))
        # The most tiles that any choices can make: each matrix's last may have a single row.
        tiles = (rows + min(rows, weight.matrices) * (height - 1)) // height
        _launch(x, weight, out, height, tiles, choices, adds)


def sort_choices(chosen: Tensor, count: int) -> Choices:
    choices = Choices(chosen.new_empty(count), chosen.new_empty(count, len(chosen)))
    with torch.cuda.device_of(chosen):
        _sort_choices[(count,)](chosen, *choices, len(chosen), BLOCK=_CHOICES_AT_ONCE)
    return choices


def _multiply_through_scratch(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
    step = min(weight.outputs, triton.cdiv(_SCRATCH // weight.columns, TILE) * TILE)
    scratch = x.new_empty(step, weight.columns)
    for first in range(0, weight.outputs, step):
        outputs = slice(first, first + step)
        floats = scratch[: weight.outputs - first]
        unpack(weight, first, floats)
        if weight.bias is None:
            torch.mm(x, floats.T, out=out[:, outputs])
        else:
            torch.addmm(weight.bias[outputs], x, floats.T, out=out[:, outputs])


def _tile_height(x: Tensor, rows: int) -> int:
    return FEW_ROWS if rows <= FEW_ROWS or x.dtype == torch.float32 else _TALL_TILE


def _launch(
    x: Tensor, weight: PackedWeight, out: Tensor, height: int, row_tiles: int,
    choices: Choices | None = None, adds: bool = False,
) -> None:  # fmt: skip
    x = x if x.stride(1) == 1 else x.contiguous()
    is_wide = weight.kind in ("int4", "fp4") and x.dtype != torch.float32
    width = 128 if is_wide else 64
    depth = TILE
    if weight.kind == "floats":  # shared memory is short, and an adapter's rank may be small
        depth = min(256 // x.element_size(), max(16, triton.next_power_of_2(weight.columns)))
    output_tiles = triton.cdiv(weight.outputs, width)
    steps = triton.cdiv(weight.columns, depth)
    # A part has at least two steps, or its sums would be more to write than its weights to read.
    parts = max(1, min(_MAX_PARTS, steps // 2, _ENOUGH_PROGRAMS // (row_tiles * output_tiles)))
    sums = x.new_empty((parts, *out.shape) if parts > 1 else 1, dtype=torch.float32)
    counts, members = choices or (None, None)
    with torch.cuda.device_of(x):
        _multiply[row_tiles, output_tiles, parts](
            x, x.stride(0), out, out.stride(0), len(out), weight.order, weight.bias,
            counts, members, sums, _arrivals(x.device), **weight_arguments(weight, x.dtype),
            MATRICES=weight.matrices, PADDED_MATRICES=triton.next_power_of_2(weight.matrices),
            REPEATS=len(out) // len(x), ADDS=adds, M=height, N=width, K=depth,
        )  # fmt: skip


@cache
def _arrivals(device: torch.device) -> Tensor:
    """How many parts of each tile are done. A launch leaves zeros, so launches must take turns."""
    return torch.zeros(_ENOUGH_PROGRAMS, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["rows", "powers", "counts", "members"])
def _multiply(
    x, x_stride, out, out_stride, rows, order, bias, counts, members, sums, arrivals,
    codes, records, powers,
    KIND: tl.constexpr, ALL_ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
    CENTER: tl.constexpr, MATRICES: tl.constexpr, PADDED_MATRICES: tl.constexpr,
    REPEATS: tl.constexpr, ADDS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = ALL_ROWS // MATRICES
    if counts is None:
        matrix = 0
        row = tl.program_id(0) * M + tl.arange(0, M)
    else:
        matrix, row = _chosen_rows(counts, members, rows, MATRICES, PADDED_MATRICES, M)
        if matrix >= MATRICES:
            return
    is_row = (row < rows)[None, :]
    long_row = row.to(tl.int64)[None, :]
    output = tl.program_id(1) * N + tl.arange(0, N)
    weight_row = matrix * OUTPUTS + output % OUTPUTS
    inputs = x + long_row // REPEATS * x_stride

    STEPS: tl.constexpr = (COLUMNS + K - 1) // K
    part = tl.program_id(2)
    parts = tl.num_programs(2)
    total = tl.zeros([N, M], tl.float32)
    for step in range(part * STEPS // parts, (part + 1) * STEPS // parts):
        weights = load_tile(
            codes, records, powers, weight_row, step, x.dtype.element_ty,
            KIND, ALL_ROWS, COLUMNS, GROUP, CENTER, N, K,
        )  # fmt: skip
        column = step * K + tl.arange(0, K)[:, None]
        is_column = (column < COLUMNS) | (COLUMNS % K == 0)
        if order is not None:
            column = tl.load(order + matrix * COLUMNS + column, is_column, 0)
        values = tl.load(inputs + column, is_column & is_row, 0.0)
        total = tl.dot(weights, values, total, input_precision="ieee")

    is_real = (output < OUTPUTS)[:, None] & is_row
    if parts > 1:
        own_sums = sums + long_row * OUTPUTS + output[:, None]
        tl.store(own_sums + part * rows * OUTPUTS, total, is_real)
        tl.debug_barrier()  # one thread reports for all
        arrived = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(arrived, 1, sem="acq_rel") < parts - 1:
            return
        tl.store(arrived, 0)
        total = tl.zeros([N, M], tl.float32)
        for other in range(parts):  # past this processor's own cache
            total += tl.load(own_sums + other * rows * OUTPUTS, is_real, 0.0, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + weight_row).to(tl.float32)[:, None]
    results = out + long_row * out_stride + output[:, None]
    if ADDS:
        total += tl.load(results, is_real, 0.0).to(tl.float32)
    tl.store(results, total.to(out.dtype.element_ty), is_real)


@triton.jit
def _chosen_rows(
    counts, members, rows, MATRICES: tl.constexpr, PADDED_MATRICES: tl.constexpr, M: tl.constexpr
):
    """This program's matrix and rows, with each matrix's rows cut into tiles. Padding is `rows`."""
    index = tl.arange(0, PADDED_MATRICES)
    count = tl.load(counts + index, index < MATRICES, 0)
    tiles = (count + M - 1) // M
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    matrix = tl.sum(is_earlier.to(tl.int32))
    place = (tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))) * M + tl.arange(0, M)
    is_member = place < tl.sum(tl.where(index == matrix, count, 0))
    return matrix, tl.load(members + matrix * rows + place, is_member, rows)


@triton.jit(do_not_specialize=["rows"])
def _sort_choices(chosen, counts, members, rows, BLOCK: tl.constexpr):
    """A program lists the rows of one matrix."""
    matrix = tl.program_id(0)
    count = tl.zeros([], tl.int32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + row, row < rows, -1) == matrix
        ones = is_own.to(tl.int32)
        tl.store(members + matrix * rows + count + tl.cumsum(ones) - 1, row, is_own)
        count += tl.sum(ones)
    tl.store(counts + matrix, count)
