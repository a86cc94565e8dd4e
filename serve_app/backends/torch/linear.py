"""Linear layers on a torch device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from serve_app.backends.cpu.packing import part_starts
from serve_app.kernels import reference
from serve_app.kernels.cpu.matrix import Matrix
from serve_app.kernels.cpu.number_types import Grid, NumberType
from serve_app.weights.arrays import to_torch
from serve_app.weights.formats.base import Dense

_PIECE = 1 << 24  # weights that are unpacked at once


class DenseLinear(nn.Module):
    """Float weights that read one input, as one matrix."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, stack: Sequence[Dense], dtype: torch.dtype) -> None:
        super().__init__()
        parts = [to_torch(weight.read(slice(0, weight.outputs))).to(dtype) for weight in stack]
        self.register_buffer("weight", parts[0] if len(parts) == 1 else torch.cat(parts))
        bias = None
        if any(weight.bias is not None for weight in stack):
            biases = [np.zeros(w.outputs) if w.bias is None else w.bias for w in stack]
            bias = torch.cat([to_torch(part).to(dtype) for part in biases])
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


class QuantizedLinear(nn.Module):
    """Weights that stay packed, and are unpacked as they are multiplied.

    They start on the CPU. `widths` are the outputs of the parts that `matrix` stacks.
    The product takes integer codes of 4 or 8 bits with one level of scales. So other codes widen
    to 8 bits, a K-quant's minimums are a second, small product, and FP8 is unpacked by torch.
    """

    words: Tensor
    scales: Tensor
    zeros: Tensor
    minimums: Tensor | None  # [groups, outputs]
    order: Tensor | None
    bias: Tensor

    def __init__(
        self, matrix: Matrix, widths: Sequence[int], inputs: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.out_features = sum(widths)
        self.in_features = inputs
        self.is_float8 = matrix.number_type == NumberType.FLOAT8
        self.bits = 4 if matrix.number_type in (NumberType.INT4, NumberType.Q4_K) else 8
        self.multiply = reference.multiply  # or the CUDA kernel, once it has been checked
        spans = zip(part_starts(widths), widths, strict=False)
        real_rows = np.concatenate([np.arange(start, start + width) for start, width in spans])
        grid = _centered(matrix.grid(real_rows))
        self.group = grid.group
        if self.bits == 4:
            words = matrix.weights.swapaxes(0, 1).reshape(-1, matrix.rows).take(real_rows, 1).T
        else:
            words = np.ascontiguousarray(matrix.codes(real_rows))
        order = None if matrix.order is None else torch.tensor(matrix.order)
        if order is None and matrix.columns != inputs:
            order = torch.arange(matrix.columns) % inputs  # padding's weights are 0
        buffers = {
            "words": _transposed(words.view(np.int32)),
            "scales": _transposed(grid.scales),
            "zeros": _transposed(grid.zeros),
            "minimums": None if grid.minimums is None else _transposed(grid.minimums),
            "order": order,
            "bias": torch.tensor(matrix.bias[real_rows], dtype=dtype),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @property
    def packed(self) -> reference.PackedWeight:
        tensors = self.words, self.scales, self.zeros, self.order
        return reference.PackedWeight(*tensors, self.bits, self.group)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        if self.is_float8:
            out = torch.cat([self._ordered(rows) @ p for p in self._pieces()], 1) + self.bias
        else:
            out = self.multiply(rows, self.packed, self.bias)
        if self.minimums is not None:
            groups = torch.unflatten(self._ordered(rows), 1, (-1, self.group))
            sums = groups.sum(2, dtype=torch.float32)
            out = (out - sums @ self.minimums).to(out.dtype)
        return out.view(*x.shape[:-1], self.out_features)

    def unpack(self) -> Tensor:
        """[outputs, inputs]"""
        columns = torch.cat([*self._pieces()], 1).T
        if self.minimums is not None:
            columns = (columns - self.minimums.T.repeat_interleave(self.group, 1)).to(columns.dtype)
        if self.order is None:
            return columns
        weight = columns.new_zeros(self.out_features, self.in_features)
        return weight.index_add_(1, self.order, columns)

    def _ordered(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows.index_select(1, self.order)

    def _pieces(self) -> Iterator[Tensor]:
        """[columns, some outputs] at a time, without the minimums."""
        if not self.is_float8:
            yield from reference.unpacked_pieces(self.packed, self.bias.dtype)
            return
        columns = 4 * len(self.words)
        groups = torch.arange(columns, device=self.words.device) // self.group
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=self.words.device)[:, None]
        step = max(1, _PIECE // columns)
        pieces = torch.split(self.words, step, 1), torch.split(self.scales, step, 1)
        for words, scales in zip(*pieces, strict=True):
            codes = (words[:, None] >> shifts).to(torch.int8).flatten(0, 1)
            # As on a CPU, through float16's bits: not every device converts FP8.
            halves = (codes.to(torch.int16) << 7 & ~0x4000).view(torch.float16)
            yield (halves * (scales * 2**8)[groups]).to(self.bias.dtype)


def _centered(grid: Grid) -> Grid:
    """Zero points take most of each minimum, or two large products of 16 bits would cancel."""
    if grid.minimums is None:
        return grid
    steps = grid.minimums / np.where(grid.scales == 0, np.inf, grid.scales)
    zeros = np.rint(steps).clip(0, 255).astype(np.uint8)
    return grid._replace(zeros=zeros, minimums=grid.minimums - zeros * grid.scales)


def _transposed(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values.T))
