"""What is known of a model without its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError, first_line, naming_model
from serve_app.runners.registry import FUSED_GPU, candidates, runner_name
from serve_app.tasks import describe_pooling, find_task, unused_positions, vector_size
from serve_app.types import ModelCard, ModelTask
from serve_app.weights.files import ModelFiles, read_json
from serve_app.weights.formats.registry import quantized_format, read_settings
from serve_app.weights.gguf.files import locate_model
from serve_app.weights.lora import adapter_settings
from serve_app.weights.pooling import PoolingSpec

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len")
_UNSTATED_CONTEXT = 2048  # for models with no limit of their own, such as BLOOM and Mamba


@dataclass(frozen=True)
class ModelDescription:
    """All that is needed to plan a model's engine, and to load it on any node."""

    engine_config: EngineConfig
    card: ModelCard
    files: ModelFiles
    config_json: Mapping[str, Any]
    adapters: Mapping[str, ModelFiles]
    runners: list[str]  # import paths, in the order to try
    sees_images: bool
    draft: "ModelDescription | None"
    pooling: PoolingSpec | None  # None if it generates

    @property
    def used_draft(self) -> "ModelDescription | None":
        return self.draft if self.engine_config.speculate else None


def describe_model(
    config: EngineConfig, runners: Mapping[str, str] | None = None
) -> ModelDescription:
    """`runners` are plug-ins, by a text in the names of the models that they serve."""
    if config.tensor_parallel and not config.runner:  # the only one that has it, on a CPU too
        config = replace(config, runner=runner_name(FUSED_GPU))
    with naming_model(config.name):
        files = locate_model(config.source, config.revision)
        folder = files.folder()
        config_json = read_json(folder / "config.json")
        quantized_format(read_settings(folder, config_json))  # refuses those that we cannot read
        adapters = {name: ModelFiles.locate(source) for name, source in config.adapters.items()}
        for adapter in adapters.values():
            adapter_settings(adapter.folder())
        settings = _with_defaults(config_json, folder, config.trust_remote_code)
        generation = read_json(folder / "generation_config.json", required=False)
        task = find_task(config, folder, config_json)
        pooling = describe_pooling(config, task, folder, settings)
        card = _card(config, settings, generation)
        if pooling:
            card = _pooling_card(card, config, task, pooling, settings)
        return ModelDescription(
            config,
            card,
            files,
            config_json,
            adapters,
            runners=candidates(config, runners or {}, task, config_json.get("model_type")),
            sees_images="vision_config" in settings,
            draft=_describe_draft(config.draft, config, card) if config.draft else None,
            pooling=pooling,
        )


def _describe_draft(source: str, target: EngineConfig, card: ModelCard) -> ModelDescription:
    """It runs in the target's replica, and so takes the settings that say where and how."""
    config = replace(
        target,
        source=source,
        name=source,
        revision=None,
        runner=None,
        adapters={},
        max_context=None,
        draft=None,
    )
    if target.tensor_parallel:  # too small to gain from it, so the first rank has all of it
        config = replace(config, tensor_parallel=False, gpu_share=1)
    draft = describe_model(config)
    if draft.card.vocabulary != card.vocabulary:
        raise SetupError(
            f"its draft has {draft.card.vocabulary} token ids, and it has {card.vocabulary}; "
            "the two must share a tokenizer"
        )
    max_context = min(card.max_context, draft.card.max_context)
    return replace(draft, card=replace(draft.card, max_context=max_context))


def _with_defaults(stated: dict[str, Any], folder: Path, trust_code: bool) -> dict[str, Any]:
    """config.json, with the settings of its language model on top."""
    if "vocab_size" in stated and "text_config" not in stated and stated.keys() & _CONTEXT_KEYS:
        return stated
    # Files may leave out what is a default, and only transformers knows those. It is slow to load.
    from transformers import AutoConfig

    try:
        full = AutoConfig.from_pretrained(folder, trust_remote_code=trust_code)
    except Exception as error:  # transformers raises many kinds
        raise SetupError(f"cannot read {folder / 'config.json'}: {first_line(error)}") from None
    settings = full.to_dict()
    text = {key: value for key, value in settings.get("text_config", {}).items() if value}
    # The language model's may be only a default, as in Gemma 3.
    end_tokens = _ids(settings.get("eos_token_id")) + _ids(text.get("eos_token_id"))
    return {**settings, **text, "eos_token_id": end_tokens}


def _card(config: EngineConfig, model: dict[str, Any], generation: dict[str, Any]) -> ModelCard:
    limit = next((model[key] for key in _CONTEXT_KEYS if model.get(key)), None)
    if limit:
        limit -= unused_positions(model)
    longest = limit and max(limit, _yarn_context(model))
    if longest and (config.max_context or 0) > longest:
        raise SetupError(f"max_context is {config.max_context}, above its {longest}")
    if "vocab_size" not in model:
        raise SetupError("it is not a language model: config.json has no vocab_size")
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return ModelCard(
        name=config.name,
        base=config.name,
        max_context=config.max_context or limit or _UNSTATED_CONTEXT,
        vocabulary=model["vocab_size"],
        end_tokens=frozenset(
            _ids(generation.get("eos_token_id")) + _ids(model.get("eos_token_id"))
        ),
        sampling_defaults=defaults,
        encoder_decoder=bool(model.get("is_encoder_decoder")),
        adapters=tuple(config.adapters),
    )


def _yarn_context(model: dict[str, Any]) -> int:
    """Qwen's instructions add YaRN to config.json, and leave `max_position_embeddings` alone."""
    rope = model.get("rope_scaling") or model.get("rope_parameters")
    if not isinstance(rope, dict) or (rope.get("rope_type") or rope.get("type")) != "yarn":
        return 0
    trained = rope.get("original_max_position_embeddings") or model.get("max_position_embeddings")
    factor = rope.get("factor")
    if not (isinstance(trained, int) and isinstance(factor, int | float) and math.isfinite(factor)):
        return 0
    return int(trained * factor)


def _pooling_card(
    card: ModelCard,
    config: EngineConfig,
    task: ModelTask,
    pooling: PoolingSpec,
    model: dict[str, Any],
) -> ModelCard:
    trained_for = min(card.max_context, int(pooling.max_tokens or card.max_context))
    return replace(
        card,
        task=task,
        max_context=config.max_context or trained_for,
        encoder_decoder=False,
        dimensions=vector_size(pooling, model) if task == "embed" else 1,
        normalizes=pooling.normalize,
    )


def _ids(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value or [])
