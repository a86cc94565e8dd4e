"""A served model: its engine's description, and what the front end needs beside that."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

from serve_app.config import Limits, ModelConfig
from serve_app.description import ModelDescription, describe_model
from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError, first_line, naming_model
from serve_app.weights.files import ModelFiles


@dataclass(frozen=True)
class ModelSpec(ModelDescription):
    """One entry of `models`, worked out once when the application is built."""

    config: ModelConfig
    tokenizer: ModelFiles
    chat_template: str | None
    limits: Limits


def describe(
    config: ModelConfig, runners: Mapping[str, str] | None = None, limits: Limits | None = None
) -> ModelSpec:
    description = describe_model(engine_config(config), runners)
    tokenizer = description.files
    with naming_model(config.name):
        if config.tokenizer:
            tokenizer = ModelFiles.locate(config.tokenizer)
        chat_template = config.chat_template and _template_text(config.chat_template)
    return ModelSpec(
        **vars(description),
        config=config,
        tokenizer=tokenizer,
        chat_template=chat_template,
        limits=limits or Limits(),
    )


def engine_config(config: ModelConfig) -> EngineConfig:
    settings = {field.name: getattr(config, field.name) for field in fields(EngineConfig)}
    return replace(EngineConfig(**settings), device=config.compute_device)


def _template_text(template_or_path: str) -> str:
    if "{{" in template_or_path or "{%" in template_or_path:
        return template_or_path
    try:
        return Path(template_or_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read the chat_template: {first_line(error)}") from None
