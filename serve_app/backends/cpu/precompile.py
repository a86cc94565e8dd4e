"""Compiling the forward pass with no model at hand: `python -m serve_app.backends.cpu.precompile`.

It is most of a first start. Since one kernel serves every model, a tiny one of zeros can have it
compiled while the real one downloads, Ray starts, and the weights are packed.
"""

import sys
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.backend import CpuBackend
from serve_app.engine.batch import Batch, Chunk
from serve_app.engine.config import EngineConfig
from serve_app.kernels.cpu.team import Team
from serve_app.models.registry import family_for
from serve_app.types import Job, ModelCard, SamplingParams
from serve_app.weights.formats.base import Dense

_SIZE = 32


class _Zeros:
    """The `Checkpoint` of a Llama with one layer."""

    path = Path()
    files = tensor_names = quantized_modules = ()
    config: ClassVar[dict[str, Any]] = {
        "model_type": "llama",
        **dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], _SIZE),
        "max_position_embeddings": _SIZE,
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads"], 1),
    }

    def has_module(self, module: str) -> bool:
        return True

    def tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.zeros(shape, np.float32)

    def linear(self, module: str, outputs: int, inputs: int) -> Dense:
        return Dense.of(self.tensor(module, (outputs, inputs)))


class _RoundingContext(LoadContext):
    """Its KV cache is of float16, for which the kernel is compiled apart."""

    rounds_activations = True


def main(is_quantized: bool) -> None:
    config = EngineConfig("zeros", kv_cache_gb=0.001)
    card = ModelCard("zeros", "zeros", _SIZE, _SIZE, frozenset(), {})
    kind = _RoundingContext if is_quantized else LoadContext
    context = kind(config, card, _Zeros(), {}, Team(1), max_cache_tokens=_SIZE)
    chunk = Chunk([0], 0, [0], 1, Job([0], SamplingParams()))
    CpuBackend(family_for(_Zeros.config), context).forward(Batch.pack([chunk]))


if __name__ == "__main__":
    main(is_quantized="quantized" in sys.argv)
