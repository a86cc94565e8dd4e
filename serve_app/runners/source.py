"""All that a runner is built from."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from serve_app.catalog import ModelSpec
from serve_app.kernels.cpu.team import Team
from serve_app.runners.budget import thread_count
from serve_app.types import ModelCard
from serve_app.weights.gptq import GptqSettings, is_gptq
from serve_app.weights.lora import Adapter, read_adapter
from serve_app.weights.tensors import Tensors

if TYPE_CHECKING:  # the engine also runs where pydantic is not installed
    from serve_app.config import ModelConfig


@dataclass(frozen=True)
class Source:
    config: "ModelConfig"
    card: ModelCard
    folder: Path
    tensors: Tensors
    gptq: GptqSettings | None
    adapters: dict[str, Adapter]
    team: Team
    cache_tokens: int  # the most that its KV cache may hold, whatever memory there is

    @classmethod
    def open(cls, spec: ModelSpec, cache_tokens: int = sys.maxsize) -> Self:
        folder = spec.checkpoint.weights_folder()
        settings = GptqSettings.read(folder)
        tensors = Tensors(folder, settings.base_name)
        adapters = {name: read_adapter(at.weights_folder()) for name, at in spec.adapters.items()}
        gptq = settings if is_gptq(tensors) else None
        team = Team(thread_count(spec.config))
        return cls(spec.config, spec.card, folder, tensors, gptq, adapters, team, cache_tokens)

    @property
    def quantized(self) -> bool:
        return self.gptq is not None or self.config.quantize != "none"

    @property
    def step_tokens(self) -> int:
        """The most in a step. Beside running streams, a long prompt gets fewer."""
        least = 1024 if self.config.compute_device == "cuda" else 256
        return max(least, 2 * self.config.max_batch)
