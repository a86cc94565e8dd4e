"""auto-gptq's solver and packer, for one linear layer."""

import copy
import logging
import sys
from importlib.util import find_spec, module_from_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from serve_app.errors import SetupError

DAMPING = 0.01


def enter_auto_gptq() -> None:
    """Make its submodules importable without its `__init__`, which fails on transformers 5."""
    if "auto_gptq" not in sys.modules:
        spec = find_spec("auto_gptq")
        if spec is None:
            raise SetupError("quantizing needs auto-gptq: install this project's 'gptq' extra")
        sys.modules["auto_gptq"] = module_from_spec(spec)
        logging.getLogger("auto_gptq").setLevel(
            logging.ERROR
        )  # it laments its missing CUDA kernels


class LinearSolver:
    """auto-gptq's solver and packer for one linear module."""

    def __init__(self, layer: nn.Module, bits: int, group_size: int) -> None:
        from auto_gptq.quantization import GPTQ, Quantizer

        class ZeroAboveNothing(Quantizer):  # type: ignore[misc]
            """The packer ruins the rest of a word when a zero point is 0."""

            def find_params(self, x: torch.Tensor, weight: bool = False) -> None:
                super().find_params(x, weight)
                lowest = self.zero == 0
                self.scale[lowest] *= self.maxq / (self.maxq - 1)
                self.zero[lowest] = 1

        self._layer = layer
        self._bits = bits
        self._group_size = group_size
        self._solver: Any = GPTQ(layer)
        self._solver.quantizer = ZeroAboveNothing()
        self._solver.quantizer.configure(bits, perchannel=True, sym=False)

    def observe(
        self, _module: nn.Module, args: tuple[torch.Tensor, ...], out: torch.Tensor
    ) -> None:
        self._solver.add_batch(args[0], out)

    def solve(self) -> dict[str, torch.Tensor]:
        """Round the layer's weights in place, and return its packed tensors."""
        from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

        solver = self._solver
        with patch("torch.cuda.synchronize"):  # it is called even where there is no GPU
            # Static groups keep a group's inputs side by side, so act-order costs serving nothing.
            scales, zeros, groups = solver.fasterquant(
                percdamp=DAMPING,
                group_size=self._group_size,
                actorder=True,
                static_groups=self._group_size > 0,
            )
        has_bias = self._layer.bias is not None
        packed = QuantLinear(self._bits, self._group_size, solver.columns, solver.rows, has_bias)
        packed.pack(copy.deepcopy(self._layer).half(), scales, zeros, groups)
        return {name: tensor.contiguous() for name, tensor in packed.state_dict().items()}
