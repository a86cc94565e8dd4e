"""Linear modules whose weights stay packed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from serve_app.backends.torch.linear import QuantizedLinear
from serve_app.kernels.cpu.linear import linear
from serve_app.kernels.cpu.matrix import Matrix
from serve_app.kernels.cpu.team import Team


class LazyWeight(torch.Tensor):
    """A stand-in for `.weight`. Most models only ask its type; any other use unpacks it."""

    unpack: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.unpack(), (args, kwargs or {}))
        return func(*args, **kwargs)


class PackedLinear(nn.Module):
    """A module that looks like `nn.Linear` to a model, though it holds no float matrix."""

    out_features: int
    in_features: int
    bias: torch.Tensor

    @property
    def weight(self) -> torch.Tensor:
        shape = self.out_features, self.in_features
        lazy: Any = LazyWeight._make_wrapper_subclass(
            LazyWeight, shape, dtype=self.bias.dtype, device=self.bias.device
        )
        lazy.unpack = self.unpack
        return lazy  # type: ignore[no-any-return]

    def unpack(self) -> torch.Tensor:
        raise NotImplementedError


class KernelLinear(PackedLinear):
    """A linear module on the CPU kernels, in float32."""

    def __init__(self, matrix: Matrix, outputs: int, inputs: int, team: Team) -> None:
        super().__init__()
        self.out_features = outputs
        self.in_features = inputs
        self.bias = torch.from_numpy(matrix.bias[:outputs])
        self.matrix = matrix
        self._team = team
        self._descriptor = np.array([matrix.descriptor()])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        matrix = self.matrix
        rows = x.detach().float().numpy().reshape(-1, self.in_features)
        if matrix.inputs != self.in_features:
            rows = np.pad(rows, ((0, 0), (0, matrix.inputs - self.in_features)))
        packed = np.empty((len(rows), matrix.columns), np.float32)
        out = np.empty((len(rows), matrix.rows), np.float32)
        self._team.run(linear, self._descriptor, np.ascontiguousarray(rows), packed, out)
        result = np.ascontiguousarray(out[:, : self.out_features])
        return torch.from_numpy(result.reshape(*x.shape[:-1], self.out_features))

    def unpack(self) -> torch.Tensor:
        values = self.matrix.read(np.arange(self.out_features, dtype=np.int32))
        return torch.from_numpy(values[:, : self.in_features].copy())


class UnpackingLinear(QuantizedLinear, PackedLinear):
    """A quantized linear module for a GPU."""
