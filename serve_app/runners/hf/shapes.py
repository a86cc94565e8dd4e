"""Recognising linear layers, which transformers has two kinds of."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from serve_app.runners.hf.linear import PackedLinear


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """(outputs, inputs), or None for another kind of module."""
    if isinstance(module, nn.Linear | PackedLinear):
        return module.out_features, module.in_features
    return (module.nf, module.nx) if isinstance(module, Conv1D) else None
