"""Linear modules whose weights stay packed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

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
    """Quantized weights on any torch device. Only the layer in use is ever unpacked."""

    def __init__(self, matrix: Matrix, outputs: int, inputs: int, like: torch.Tensor) -> None:
        super().__init__(outputs, inputs, torch.tensor(matrix.bias[:outputs]).to(like))
        self._bits, self._group = BITS[matrix.format], matrix.group

        def by_row(tiles: Any) -> torch.Tensor:
            return torch.tensor(tiles.swapaxes(1, 2).reshape(matrix.rows, -1)[:outputs].copy())

        self._codes = by_row(matrix.weights.view(np.int32)).view(torch.uint8).to(like.device)
        self._scales = by_row(matrix.groups["scale"]).to(like.device)
        self._zeros = by_row(matrix.groups["zero"]).to(like.device)
        order = np.arange(matrix.columns) % inputs if matrix.order is None else matrix.order
        self._order = torch.tensor(order, device=like.device).long()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x[..., self._order], self._in_own_order(), self.bias)

    def unpack(self) -> torch.Tensor:
        weight = self.bias.new_zeros(self.out_features, self.in_features)
        return weight.index_add_(1, self._order, self._in_own_order())

    def _in_own_order(self) -> torch.Tensor:
        codes, dtype = self._codes, self.bias.dtype
        if self._bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        scales, zeros = (
            part.to(dtype).repeat_interleave(self._group, 1)[:, : codes.shape[1]]
            for part in (self._scales, self._zeros)
        )
        return (codes.to(dtype) - zeros) * scales
