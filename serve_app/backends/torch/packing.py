"""Weights in the layout of the GPU's products, from the CPU's matrices or from floats."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serve_app.backends.cpu.packing import part_starts
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.matrix import Matrix
from serve_app.kernels.cpu.number_types import NumberType
from serve_app.kernels.packed import TILE, Kind, PackedWeight, pack_nibbles, round_rows

# Codes of 5 or 6 bits widen to bytes.
_KINDS: dict[NumberType, Kind] = {
    NumberType.INT4: "int4",
    NumberType.Q4_K: "int4",
    NumberType.MXFP4: "fp4",
    NumberType.FLOAT8: "fp8",
}
# From the middle of their codes, a K-quant's offsets are small, and so lose little in 16 bits.
_CENTERS = {NumberType.Q4_K: 8, NumberType.Q5_K: 16}
_PIECE = 1 << 24  # weights that are rounded at once


def from_matrix(
    matrix: Matrix, widths: Sequence[int], inputs: int, dtype: torch.dtype
) -> PackedWeight:
    """On the CPU. `widths` are the outputs of the parts that `matrix` stacks."""
    spans = zip(part_starts(widths), widths, strict=False)
    rows = np.concatenate([np.arange(start, start + width) for start, width in spans])
    kind = _KINDS.get(matrix.number_type, "int8")
    center = _CENTERS.get(matrix.number_type, 0)
    columns = inputs if matrix.order is None else matrix.columns
    if kind in ("int4", "fp4"):
        words = np.ascontiguousarray(matrix.weights[rows // LANES, :, rows % LANES])
        codes = pack_nibbles(torch.from_numpy(words.view(np.uint8)))
    else:
        codes = torch.from_numpy(matrix.codes(rows).view(np.uint8)[:, :columns]).contiguous()
    grid = matrix.grid(rows)
    scales = grid.scales.astype(np.float32)
    if kind in ("fp4", "fp8"):
        fields: list[Any] = [
            2 * scales if kind == "fp4" else scales
        ]  # the CPU's levels are doubled
    else:
        fields = [scales, grid.zeros if grid.minimums is None else center * scales - grid.minimums]
    records = torch.from_numpy(np.stack([field.T for field in fields], -1)).contiguous()
    return PackedWeight(
        kind,
        codes,
        inputs,
        scales=records if len(fields) == 1 else records.to(dtype),
        group=grid.group,
        center=center,
        order=None if matrix.order is None else torch.tensor(matrix.order[None], dtype=torch.int32),
        bias=torch.tensor(matrix.bias[rows], dtype=dtype),
    )


def rounded_to_float8(weight: Tensor, bias: Tensor | None) -> PackedWeight:
    """With one scale for each output."""
    inputs = weight.shape[1]
    pieces = torch.split(weight, max(1, _PIECE // inputs))
    codes, scales = zip(*map(round_rows, pieces), strict=True)
    as_bytes = torch.cat([piece.view(torch.uint8) for piece in codes])
    group = max(TILE, 1 << (inputs - 1).bit_length())
    return PackedWeight("fp8", as_bytes, inputs, torch.cat(scales)[None], group, bias=bias)
