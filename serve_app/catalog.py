"""A served model: its engine's description, and what the front end needs beside that."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

from serve_app.config import Limits, ModelConfig
from serve_app.description import ModelDescription, describe_model
from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError, first_line, naming_model
from serve_app.weights.files import ModelFiles, read_json
from serve_app.weights.gguf.files import locate_model
from serve_app.weights.headers import read_headers
from serve_app.weights.tensors import has_packed_weights

_TEMPLATES = Path(__file__).parent / "text/prompt/templates"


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
    if config.has_automatic_mps and is_quantized(config):
        # MPS has no product for packed weights, and would unpack them all in every step.
        config = config.model_copy(update={"device": "cpu"})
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
    # Ranks on a CPU reserve no GPU, but are counted by `gpu` all the same.
    share = config.gpu or config.gpu_share
    return replace(EngineConfig(**settings), device=config.compute_device, gpu_share=share)


def is_template_path(chat_template: str) -> bool:
    """As against a template's own text, or the name of one that comes with Tokenray."""
    is_text = "{{" in chat_template or "{%" in chat_template
    return not is_text and chat_template not in _named_templates()


def is_quantized(config: ModelConfig) -> bool:
    if config.quantize != "none":
        return True
    with naming_model(config.name):
        files = locate_model(config.source, config.revision)
        config_json = read_json(files.folder() / "config.json")
        return has_packed_weights(read_headers(files, config_json) or {})


def _named_templates() -> dict[str, Path]:
    return {path.stem: path for path in _TEMPLATES.glob("*.jinja")}


def _template_text(chat_template: str) -> str:
    if named := _named_templates().get(chat_template):
        return named.read_text(encoding="utf-8")
    if not is_template_path(chat_template):
        return chat_template
    try:
        return Path(chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read the chat_template: {first_line(error)}") from None
