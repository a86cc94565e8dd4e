"""Linear layers on a torch device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from serve_app.backends.cpu.packing import part_starts
from serve_app.kernels import reference
from serve_app.kernels.cpu.matrix import BITS, Matrix
from serve_app.weights.arrays import to_torch
from serve_app.weights.formats.base import Dense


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
    """

    words: Tensor
    scales: Tensor
    zeros: Tensor
    order: Tensor | None
    bias: Tensor

    def __init__(
        self, matrix: Matrix, widths: Sequence[int], inputs: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.out_features = sum(widths)
        self.in_features = inputs
        self.bits = BITS[matrix.number_type]
        self.group = matrix.group
        self.multiply = reference.multiply  # or the CUDA kernel, once it has been checked
        spans = zip(part_starts(widths), widths, strict=False)
        real_rows = np.concatenate([np.arange(start, start + width) for start, width in spans])

        def by_output(tiles: NDArray[Any]) -> Tensor:
            return torch.from_numpy(
                tiles.swapaxes(0, 1).reshape(-1, matrix.rows).take(real_rows, 1)
            )

        order = None if matrix.order is None else torch.tensor(matrix.order)
        if order is None and matrix.columns != inputs:
            order = torch.arange(matrix.columns) % inputs  # padding's weights are 0
        buffers = {
            "words": by_output(matrix.weights.view(np.int32)),
            "scales": by_output(matrix.groups["scale"]),
            "zeros": by_output(matrix.groups["zero"]),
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
        out = self.multiply(x.reshape(-1, self.in_features), self.packed, self.bias)
        return out.view(*x.shape[:-1], self.out_features)

    def unpack(self) -> Tensor:
        """[outputs, inputs]"""
        columns = torch.cat([*reference.unpacked_pieces(self.packed, self.bias.dtype)], 1).T
        if self.order is None:
            return columns
        weight = columns.new_zeros(self.out_features, self.in_features)
        return weight.index_add_(1, self.order, columns)
