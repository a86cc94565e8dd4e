"""The function between an MLP's two products, with its gate, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.reference import QUICK_GELU_SLOPE

_NUMBERS = 1024  # of each program


def activate(x: Tensor, kind: str, limit: float = 0.0) -> Tensor:
    is_gated = kind.endswith("GLU")
    width = x.shape[1] // 2 if is_gated else x.shape[1]
    out = x.new_empty(len(x), width)
    columns = min(_NUMBERS, triton.next_power_of_2(width))
    rows = _NUMBERS // columns
    with torch.cuda.device_of(x):
        _activate[triton.cdiv(len(x), rows), triton.cdiv(width, columns)](
            x, out, len(x), x.stride(0), limit,
            KIND=kind, GATED=is_gated, SLOPE=QUICK_GELU_SLOPE, WIDTH=width, ROWS=rows,
            COLUMNS=columns,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _activate(
    x, out, count, stride, limit, KIND: tl.constexpr, GATED: tl.constexpr, SLOPE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = (row < count) & (column < WIDTH)
    gate = tl.load(x + row * stride + column, real, 0.0).to(tl.float32)
    if KIND == "SWIGLU":
        result = gate * tl.sigmoid(gate)
    elif KIND == "CLAMPED_SWIGLU":
        gate = tl.minimum(gate, limit)
        result = gate * tl.sigmoid(gate * SLOPE)
    elif KIND == "GELU":
        result = gate * 0.5 * (1 + tl.erf(gate * 0.7071067811865476))
    else:  # (1 + tanh(y)) / 2 is sigmoid(2 * y), and the factor is 2 * sqrt(2 / pi)
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    if GATED:
        up = tl.load(x + row * stride + WIDTH + column, real, 0.0).to(tl.float32)
        if KIND == "CLAMPED_SWIGLU":
            up = tl.minimum(tl.maximum(up, -limit), limit) + 1
        result *= up
    tl.store(out + row * WIDTH + column, result, real)
