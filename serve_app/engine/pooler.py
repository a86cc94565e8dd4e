"""From a text's hidden states to its vector.

Each text is computed by itself, and without BLAS, whose threads would spin beside the kernels'.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.vectors import normalized

Floats = NDArray[np.float32]

_erf = np.vectorize(math.erf, [np.float32])
_ACTIVATIONS: dict[str, Callable[[Floats], Any]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}


class DenseLayer(NamedTuple):
    """A linear layer on a pooled vector."""

    weight: Floats  # [outputs, inputs]
    bias: Floats | float = 0.0
    activation: str = "Identity"


@dataclass(frozen=True)
class Pooler:
    """Pools in each mode, joins the results, and applies dense layers. A score is a vector of 1."""

    modes: Sequence[str]  # as sentence-transformers names them
    layers: Sequence[DenseLayer] = ()
    normalize: bool = False

    @property
    def reads_only_last(self) -> bool:
        return set(self.modes) == {"lasttoken"}

    def pool(self, hidden: Floats, first_position: int) -> Floats:
        """`hidden` has the rows from `first_position` to the text's end."""
        vector = np.concatenate([_pool(mode, hidden, first_position) for mode in self.modes])
        for weight, bias, activation in self.layers:
            vector = _ACTIVATIONS[activation](np.einsum("oi,i->o", weight, vector) + bias)
        return normalized(vector) if self.normalize else vector


def _pool(mode: str, hidden: Floats, first_position: int) -> Any:
    match mode:
        case "cls":
            return hidden[0]
        case "lasttoken":
            return hidden[-1]
        case "max":
            return hidden.max(0)
        case "mean":
            return hidden.mean(0)
        case "mean_sqrt_len_tokens":
            return hidden.sum(0) / math.sqrt(len(hidden))
        case "weightedmean":
            weights = np.arange(len(hidden), dtype=np.float32) + first_position + 1
            return np.average(hidden, 0, weights)
    raise ValueError(mode)
