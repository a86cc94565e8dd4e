"""Linear layers on a torch device."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from serve_app.kernels import packed
from serve_app.kernels.packed import TENSOR_FIELDS, Choices, PackedWeight
from serve_app.weights.arrays import to_torch
from serve_app.weights.formats.base import Dense

Multiply = Callable[[Tensor, PackedWeight, Tensor], None]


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
        self.out_features = len(self.weight)

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight("floats", self.weight, self.weight.shape[1], bias=self.bias)

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        result = nn.functional.linear(x, self.weight, self.bias)
        return result if out is None else out.copy_(result)


class PackedModule(nn.Module):
    """A `PackedWeight` whose tensors are buffers, and so follow the module to a device."""

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        self._fields: dict[str, Any] = weight._asdict()
        for name in TENSOR_FIELDS:
            self.register_buffer(name, self._fields.pop(name), persistent=False)

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(**self._fields, **{name: getattr(self, name) for name in TENSOR_FIELDS})


class QuantizedLinear(PackedModule):
    """Weights that stay packed, and are unpacked as they are multiplied."""

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__(weight)
        self.out_features = weight.outputs
        self.in_features = weight.inputs
        self.dtype = dtype  # of its inputs
        self.multiply: Multiply = packed.multiply  # or a CUDA kernel, once it has been checked

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        if out is None:
            out = x.new_empty(len(rows), self.out_features)
        self.multiply(rows, self.packed, out)
        return out.view(*x.shape[:-1], self.out_features)

    def unpack(self) -> Tensor:
        """[outputs, inputs]"""
        weight = self.packed
        columns = torch.cat([*packed.unpacked_pieces(weight, self.dtype)])
        if weight.order is None:
            return columns
        unordered = columns.new_zeros(self.out_features, self.in_features)
        return unordered.index_add_(1, weight.order[0], columns)


class GroupedLinear(nn.Module):
    """Matrices of one size, of which each row is multiplied by one: experts, or LoRA adapters.

    All of one variant take a single launch, which reads only those that are chosen.
    """

    def __init__(self, weights: Sequence[PackedWeight]) -> None:
        super().__init__()
        stacks = [packed.stack([*alike]) for _, alike in groupby(weights, attrgetter("variant"))]
        self.stacks: Any = nn.ModuleList(map(PackedModule, stacks))
        self.out_features = weights[0].outputs
        self.count = len(weights)
        self.kernels: ModuleType = packed  # or their namesakes for CUDA, once they are checked

    def sort(self, chosen: Tensor) -> Choices:
        choices: Choices = self.kernels.sort_choices(chosen, self.count)
        return choices

    def forward(self, x: Tensor, out: Tensor, choices: Choices, adds: bool = False) -> Tensor:
        """See `packed.multiply_chosen`."""
        first = 0
        for stack in self.stacks:
            weight = stack.packed
            self.kernels.multiply_chosen(x, weight, out, choices.of(first, weight.matrices), adds)
            first += weight.matrices
        return out


def side_by_side(x: Tensor, modules: Any, rows: int, **options: Any) -> Tensor:
    """Each module writes its own columns of one result, which has so many `rows`."""
    *starts, width = accumulate((module.out_features for module in modules), initial=0)
    out = x.new_empty(rows, width)
    for module, start in zip(modules, starts, strict=True):
        module(x, out[:, start : start + module.out_features], **options)
    return out
