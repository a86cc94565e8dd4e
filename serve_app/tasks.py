"""Whether a checkpoint generates, embeds or reranks; and for the last two, how it pools."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError
from serve_app.types import ModelTask
from serve_app.weights.files import read_json
from serve_app.weights.pooling import (
    DenseModule,
    PoolingSpec,
    read_embedder,
    read_modules,
    read_text_settings,
)

# These count positions from the padding token's id plus one.
_AFTER_PADDING = {"roberta", "xlm-roberta", "camembert", "mpnet"}
_ENCODERS = _AFTER_PADDING | {"bert", "distilbert", "modernbert", "electra", "albert", "deberta-v2"}
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
# The two linear modules, with a tanh between them, that score an encoder's first token.
_SCORE_HEADS = {
    "bert": ("pooler.dense", "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
}
_MODES = {"last": "lasttoken"}  # the config's word, where the files have another


def find_task(config: EngineConfig, folder: Path, model: Mapping[str, Any]) -> ModelTask:
    """`model` is config.json."""
    if config.task:
        return config.task
    architecture = _architecture(model)
    kinds = {kind for kind, _ in read_modules(folder)}
    if "Pooling" in kinds:
        return "embed"
    if _is_classifier(model) or "LogitScore" in kinds or _is_named_qwen3_reranker(config):
        return "rerank"
    if architecture.endswith(_OTHER_HEADS):
        raise SetupError(f"it is a {architecture}, which neither generates, embeds nor reranks")
    is_encoder = model.get("model_type") in _ENCODERS and not model.get("is_decoder")
    return "embed" if is_encoder or architecture.endswith("ForMaskedLM") else "generate"


def describe_pooling(
    config: EngineConfig, task: ModelTask, folder: Path, model: Mapping[str, Any]
) -> PoolingSpec | None:
    """The checkpoint's own, under the config's keys. None for a model that generates."""
    _check_keys(config, task)
    if task == "generate":
        return None
    spec = _embedder(config, folder, model) if task == "embed" else _reranker(config, folder, model)
    default_prompt = config.default_prompt or spec.default_prompt
    spec = replace(spec, prompts={**spec.prompts, **config.prompts}, default_prompt=default_prompt)
    if default_prompt and default_prompt not in spec.prompts:
        raise SetupError(f"its default_prompt {default_prompt!r} is not among its 'prompts'")
    return spec


def unused_positions(model: Mapping[str, Any]) -> int:
    """How many of `max_position_embeddings` no token can have."""
    return model.get("pad_token_id", 1) + 1 if model.get("model_type") in _AFTER_PADDING else 0


def vector_size(spec: PoolingSpec, model: Mapping[str, Any]) -> int:
    return spec.dense[-1].outputs if spec.dense else len(spec.modes) * hidden_size(model)


def hidden_size(model: Mapping[str, Any]) -> int:
    for key in ("hidden_size", "d_model", "dim", "n_embd"):
        if key in model:
            return int(model[key])
    raise SetupError("config.json has no hidden_size")


def _check_keys(config: EngineConfig, task: ModelTask) -> None:
    tasks_of_keys = {
        "pooling": ["embed"],
        "normalize": ["embed"],
        "dense_layers": ["embed"],
        "prompts": ["embed", "rerank"],
        "default_prompt": ["embed", "rerank"],
        "draft": ["generate"],
    }
    for key, tasks in tasks_of_keys.items():
        if getattr(config, key) not in (None, {}) and task not in tasks:
            raise SetupError(f"its task is {task}, and '{key}' is for {' or '.join(tasks)}")
    if task != "generate" and config.gpu_share > 1:
        raise SetupError(f"its task is {task}, so it cannot span GPUs; give it more replicas")


def _embedder(config: EngineConfig, folder: Path, model: Mapping[str, Any]) -> PoolingSpec:
    spec = read_embedder(folder)
    if not read_modules(folder) and _architecture(model).endswith("ForCausalLM"):
        spec = replace(spec, modes=("lasttoken",))  # only that token has seen the whole text
    if config.pooling:
        spec = replace(spec, modes=(_MODES.get(config.pooling, config.pooling),))
    if config.normalize is not None:
        spec = replace(spec, normalize=config.normalize)
    if config.dense_layers is False:
        spec = replace(spec, dense=())
    pooled = len(spec.modes) * hidden_size(model)
    if spec.dense and spec.dense[0].inputs != pooled:
        raise SetupError(
            f"its pooling gives {pooled} numbers, but its dense layer takes {spec.dense[0].inputs}"
        )
    return spec


def _reranker(config: EngineConfig, folder: Path, model: Mapping[str, Any]) -> PoolingSpec:
    spec = replace(read_text_settings(folder), modes=("lasttoken",))
    if not _is_classifier(model):
        if model.get("model_type") != "qwen3":
            raise SetupError(
                "it has no head that scores; a reranker is a sequence classifier with one label, "
                "or a Qwen3-Reranker"
            )
        return replace(spec, answer_tokens=_answer_tokens(folder), asks_question=True)
    labels = len(model["id2label"]) if "id2label" in model else model.get("num_labels", 2)
    if labels != 1:
        raise SetupError(f"it is a classifier with {labels} labels, and a reranker has one")
    width = hidden_size(model)
    if names := _SCORE_HEADS.get(model.get("model_type", "")):
        head = DenseModule(names[0], width, width, "Tanh"), DenseModule(names[1], 1, width)
        return replace(spec, modes=("cls",), dense=head)
    asks_question = _is_named_qwen3_reranker(config)
    return replace(spec, dense=(DenseModule("score", 1, width),), asks_question=asks_question)


def _answer_tokens(folder: Path) -> tuple[int, int]:
    tokenizer = Tokenizer.from_str(json.dumps(read_json(folder / "tokenizer.json")))
    yes = tokenizer.token_to_id("yes")
    no = tokenizer.token_to_id("no")
    if yes is None or no is None:
        raise SetupError("its tokenizer has no token for 'yes' or for 'no'")
    return yes, no


def _architecture(model: Mapping[str, Any]) -> str:
    return str((model.get("architectures") or [""])[0])


def _is_classifier(model: Mapping[str, Any]) -> bool:
    return _architecture(model).endswith("ForSequenceClassification")


def _is_named_qwen3_reranker(config: EngineConfig) -> bool:
    """Its first release has the files of a chat model, and only its name tells."""
    return "qwen3-reranker" in config.source.lower()
