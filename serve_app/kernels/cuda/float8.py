"""Products of FP8 by FP8, which tensor cores do at twice the rate of 16 bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.cuda import products
from serve_app.kernels.packed import FLOAT8_MAX, PackedWeight

_ALIGNMENT = 16  # of both sides of a matrix, for cuBLAS
_BLOCK = 4096


def suits(weight: PackedWeight) -> bool:
    """torch's product takes one scale for each output, and none for blocks of inputs."""
    has_row_scales = weight.kind == "fp8" and weight.group >= weight.columns
    is_aligned = weight.outputs % _ALIGNMENT == 0 and weight.columns % _ALIGNMENT == 0
    return has_row_scales and is_aligned and weight.order is None


def multiply(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
    """`x` is rounded to FP8 too, with a scale for each row."""
    if not len(x) or not out.is_contiguous():
        products.multiply(x, weight, out)
        return
    assert weight.scales is not None
    codes, scales = round_rows(x)
    columns = weight.codes.view(torch.float8_e4m3fn).T
    column_scales = weight.scales.view(1, -1)
    torch._scaled_mm(
        codes, columns, scales, column_scales, bias=weight.bias, out_dtype=out.dtype, out=out
    )


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    rows, width = x.shape
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    block = min(_BLOCK, triton.next_power_of_2(width))
    with torch.cuda.device_of(x):
        _round_rows[(rows,)](x, codes, scales, WIDTH=width, BLOCK=block, LARGEST=FLOAT8_MAX)
    return codes, scales


@triton.jit
def _round_rows(x, codes, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, LARGEST: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(values))
    scale = tl.maximum(tl.max(peaks) / LARGEST, 1e-30)
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        rounded = (values / scale).to(codes.dtype.element_ty)
        tl.store(codes + row * WIDTH + column, rounded, column < WIDTH)
