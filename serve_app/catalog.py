"""What is known of a model without loading it. Worked out once, when the application is built."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from serve_app.errors import SetupError, first_line, naming_model
from serve_app.runners.registry import candidates
from serve_app.types import ModelCard
from serve_app.weights.checkpoint import Checkpoint, read_json
from serve_app.weights.gptq import GptqSettings
from serve_app.weights.lora import adapter_settings

if TYPE_CHECKING:  # the engine also runs where pydantic is not installed
    from serve_app.config import Limits, ModelConfig

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len")
_UNSTATED_CONTEXT = 2048  # for models with no limit of their own, such as BLOOM and Mamba


@dataclass(frozen=True)
class ModelSpec:
    config: "ModelConfig"
    card: ModelCard
    checkpoint: Checkpoint
    tokenizer: Checkpoint
    chat_template: str | None
    adapters: Mapping[str, Checkpoint]
    runners: list[str]  # import paths, in the order to try
    sees_images: bool
    draft: "ModelSpec | None" = None
    stated_limits: "Limits | None" = None

    @property
    def limits(self) -> "Limits":
        from serve_app.config import Limits

        return self.stated_limits or Limits()


def describe(
    config: "ModelConfig", runners: Mapping[str, str] | None = None, limits: "Limits | None" = None
) -> ModelSpec:
    with naming_model(config.name):
        checkpoint = Checkpoint.locate(config.source, config.revision)
        folder = checkpoint.folder()
        GptqSettings.read(folder)  # refuses other kinds before their weights are downloaded
        adapters = {name: Checkpoint.locate(source) for name, source in config.adapters.items()}
        for adapter in adapters.values():
            adapter_settings(adapter.folder())
        model = _model_settings(folder, config)
        card = _card(config, model, read_json(folder / "generation_config.json", required=False))
        return ModelSpec(
            config,
            card,
            checkpoint,
            tokenizer=Checkpoint.locate(config.tokenizer) if config.tokenizer else checkpoint,
            chat_template=config.chat_template and _template_text(config.chat_template),
            adapters=adapters,
            runners=candidates(config, runners or {}),
            sees_images="vision_config" in model,
            draft=_describe_draft(config, card) if config.draft else None,
            stated_limits=limits,
        )


def _describe_draft(config: "ModelConfig", card: ModelCard) -> ModelSpec:
    """It runs in the same replica, and so takes the settings that say where and how."""
    own = ("revision", "tokenizer", "chat_template", "runner", "max_context", "draft")
    names: dict[str, Any] = {"source": config.draft, "name": config.draft, "adapters": {}}
    draft = describe(config.model_copy(update=dict.fromkeys(own) | names))
    if draft.card.vocabulary != card.vocabulary:
        raise SetupError(
            f"its draft has {draft.card.vocabulary} token ids, and it has {card.vocabulary}; "
            "the two must share a tokenizer"
        )
    return replace(
        draft, card=replace(draft.card, max_context=min(card.max_context, draft.card.max_context))
    )


def _model_settings(folder: Path, config: "ModelConfig") -> dict[str, Any]:
    """config.json, with the settings of its language model on top."""
    model = read_json(folder / "config.json")
    if "vocab_size" in model and "text_config" not in model and model.keys() & _CONTEXT_KEYS:
        return model
    # Files may leave out what is a default, and only transformers knows those. It is slow to load.
    from transformers import AutoConfig

    try:
        full = AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # transformers raises many kinds
        raise SetupError(f"cannot read {folder / 'config.json'}: {first_line(error)}") from None
    settings = full.to_dict()
    text = {key: value for key, value in settings.get("text_config", {}).items() if value}
    return dict(settings | text)


def _card(config: "ModelConfig", model: dict[str, Any], generation: dict[str, Any]) -> ModelCard:
    limit = next((model[key] for key in _CONTEXT_KEYS if model.get(key)), None)
    if limit and (config.max_context or 0) > limit:
        raise SetupError(f"max_context is {config.max_context}, above its {limit}")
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


def _ids(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value or [])


def _template_text(template_or_path: str) -> str:
    if "{{" in template_or_path or "{%" in template_or_path:
        return template_or_path
    try:
        return Path(template_or_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read the chat_template: {first_line(error)}") from None
