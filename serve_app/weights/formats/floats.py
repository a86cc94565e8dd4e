"""Weights that are not quantized."""

from collections.abc import Iterable
from functools import partial

from serve_app.errors import SetupError
from serve_app.weights.formats.base import Dense
from serve_app.weights.tensors import Tensors


class Floats:
    """A module is one tensor, `weight` [outputs, inputs], of float32, float16 or bfloat16."""

    def modules(self, tensor_names: Iterable[str]) -> set[str]:
        return {name.removesuffix(".weight") for name in tensor_names if name.endswith(".weight")}

    def read(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> Dense:
        name = f"{module}.weight"
        dtype = tensors[name].float_type
        if dtype is None:
            raise SetupError(f"{module} is not stored as float32, float16, bfloat16 or GPTQ")
        return Dense(outputs, inputs, dtype, partial(tensors.read, name, (outputs, inputs)))
