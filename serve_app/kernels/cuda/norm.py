"""The residual sum and its norm, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.reference import NormWeights

_NUMBERS = 2048  # of a program, unless one row has more
_NUMBERS_A_WARP = 512


def add_norm(
    x: Tensor, residual: Tensor | None, norm: NormWeights, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    count, width = x.shape
    out = x.new_empty(x.shape)
    total = x if residual is None else x.new_empty(x.shape)
    columns = triton.next_power_of_2(width)
    rows = max(1, _NUMBERS // columns)
    with torch.cuda.device_of(x):
        _add_norm[(triton.cdiv(count, rows),)](
            x, residual, norm.weight, norm.bias, out, total, count, x.stride(0),
            0 if residual is None else residual.stride(0), float(scale), norm.epsilon,
            WIDTH=width, ROWS=rows, COLUMNS=columns,
            num_warps=min(16, rows * columns // _NUMBERS_A_WARP),
        )  # fmt: skip
    return out, total


@triton.jit(do_not_specialize=["count"])
def _add_norm(
    x, residual, weight, bias, out, total, count, x_stride, residual_stride, scale, epsilon,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    real = (row < count) & (column < WIDTH)
    values = tl.load(x + row * x_stride + column, real, 0.0).to(tl.float32)
    if residual is not None:
        earlier = tl.load(residual + row * residual_stride + column, real, 0.0).to(tl.float32)
        rounded = (earlier + scale * values).to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + column, rounded, real)
        values = rounded.to(tl.float32)
    if bias is not None:
        values = tl.where(real, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon)
    values *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values, real)
