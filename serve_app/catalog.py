"""What is known of a model without loading it. Worked out once, when the application is built."""

from dataclasses import dataclass
from typing import Any

from serve_app.config import ModelConfig
from serve_app.errors import SetupError, naming_model
from serve_app.runners.fused.architecture import Architecture
from serve_app.types import ModelCard
from serve_app.weights.checkpoint import Checkpoint, read_json

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    checkpoint: Checkpoint
    card: ModelCard


def describe(config: ModelConfig) -> ModelSpec:
    with naming_model(config.name):
        checkpoint = Checkpoint.locate(config.source)
        folder = checkpoint.folder()
        model = read_json(folder / "config.json")
        generation = read_json(folder / "generation_config.json", required=False)
        arch = Architecture.from_config(model)
        if (config.max_context or 0) > arch.max_context:
            raise SetupError(f"max_context is {config.max_context}, above its {arch.max_context}")
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    card = ModelCard(
        name=config.name,
        max_context=config.max_context or arch.max_context,
        vocabulary=arch.vocabulary,
        end_tokens=frozenset(
            _ids(generation.get("eos_token_id")) + _ids(model.get("eos_token_id"))
        ),
        sampling_defaults=defaults,
    )
    return ModelSpec(config, checkpoint, card)


def _ids(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value or [])
