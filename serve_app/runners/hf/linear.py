"""Linear modules whose weights stay packed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from serve_app.kernels import reference
from serve_app.kernels.cpu.linear import linear
from serve_app.kernels.cpu.matrix import BITS, Matrix
from serve_app.kernels.cpu.team import Team


class LazyWeight(torch.Tensor):
    """Stands where a model expects `.weight`. Most only ask its type; any other use unpacks it."""

    unpack: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.unpack(), (args, kwargs or {}))
        return func(*args, **kwargs)


class PackedLinear(nn.Module):
    def __init__(self, outputs: int, inputs: int, bias: torch.Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features, self.bias = outputs, inputs, bias

    @property
    def weight(self) -> torch.Tensor:
        shape, like = (self.out_features, self.in_features), self.bias
        lazy: Any = LazyWeight._make_wrapper_subclass(
            LazyWeight, shape, dtype=like.dtype, device=like.device
        )
        lazy.unpack = self.unpack
        return lazy  # type: ignore[no-any-return]

    def unpack(self) -> torch.Tensor:
        raise NotImplementedError


class KernelLinear(PackedLinear):
    """On the CPU kernels, in float32."""

    def __init__(self, matrix: Matrix, outputs: int, inputs: int, team: Team) -> None:
        super().__init__(outputs, inputs, torch.from_numpy(matrix.bias[:outputs]))
        self.matrix, self._team = matrix, team
        self._descriptor = np.array([matrix.descriptor()])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        matrix, rows = self.matrix, x.detach().float().numpy().reshape(-1, self.in_features)
        if matrix.inputs != self.in_features:
            rows = np.pad(rows, ((0, 0), (0, matrix.inputs - self.in_features)))
        staged = np.empty((len(rows), matrix.columns), np.float32)
        out = np.empty((len(rows), matrix.rows), np.float32)
        self._team.run(linear, self._descriptor, np.ascontiguousarray(rows), staged, out)
        result = np.ascontiguousarray(out[:, : self.out_features])
        return torch.from_numpy(result.reshape(*x.shape[:-1], self.out_features))

    def unpack(self) -> torch.Tensor:
        values = self.matrix.read(np.arange(self.out_features, dtype=np.int32))
        return torch.from_numpy(values[:, : self.in_features].copy())


class UnpackingLinear(PackedLinear):
    """Quantized weights for any torch device. They start on the CPU, and move with the model."""

    words: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    order: torch.Tensor | None

    def __init__(self, matrix: Matrix, outputs: int, inputs: int, like: torch.Tensor) -> None:
        bias = torch.tensor(matrix.bias[:outputs], dtype=like.dtype)
        super().__init__(outputs, inputs, nn.Buffer(bias, persistent=False))
        self.bits, self.group = BITS[matrix.format], matrix.group
        self.multiply = reference.multiply  # or the CUDA kernel, once it has been checked
        tiled = {
            "words": matrix.weights.view(np.int32),
            "scales": matrix.groups["scale"],
            "zeros": matrix.groups["zero"],
        }
        for name, tiles in tiled.items():
            by_output = tiles.swapaxes(0, 1).reshape(-1, matrix.rows)[:, :outputs].copy()
            self.register_buffer(name, torch.from_numpy(by_output), persistent=False)
        order = None if matrix.order is None else torch.tensor(matrix.order)
        if order is None and matrix.columns != inputs:
            order = torch.arange(matrix.columns) % inputs  # padding's weights are 0
        self.register_buffer("order", order, persistent=False)

    @property
    def packed(self) -> reference.PackedWeight:
        tensors = self.words, self.scales, self.zeros, self.order
        return reference.PackedWeight(*tensors, self.bits, self.group)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.multiply(x.reshape(-1, self.in_features), self.packed, self.bias)
        return out.view(*x.shape[:-1], self.out_features)

    def unpack(self) -> torch.Tensor:
        columns = torch.cat([*reference.unpacked_pieces(self.packed, self.bias.dtype)], 1).T
        if self.order is None:
            return columns
        weight = columns.new_zeros(self.out_features, self.in_features)
        return weight.index_add_(1, self.order, columns)
