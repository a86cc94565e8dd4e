"""Weights that are not quantized."""

from functools import partial
from typing import Any

import numpy as np

from serve_app.weights.formats.base import Dense, unreadable
from serve_app.weights.tensors import Tensors


class Floats:
    """A module is one tensor, `weight` [outputs, inputs], of float32, float16 or bfloat16."""

    def modules(self, tensors: Tensors) -> set[str]:
        return {name.removesuffix(".weight") for name in tensors if name.endswith(".weight")}

    def read(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> Dense:
        name = f"{module}.weight"
        read = partial(tensors.read, name, (outputs, inputs))
        return Dense(outputs, inputs, self.dtype(tensors, name), read)

    def dtype(self, tensors: Tensors, name: str) -> np.dtype[Any]:
        header = tensors[name]
        if header.float_type is None:
            raise unreadable(f"{name} is stored as {header.dtype}, and has no scales that we know")
        return header.float_type
