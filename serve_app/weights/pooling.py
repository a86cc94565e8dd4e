"""How a checkpoint makes one vector of a text, as its sentence-transformers files say."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from serve_app.errors import SetupError, first_line
from serve_app.weights.files import read_json

# Older files have a flag for each mode. Several modes' results are joined in this order.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU")
_ORDER = ("Transformer", "Pooling", "Dense", "Normalize")


class DenseModule(NamedTuple):
    """Where to find a linear layer that follows the pooling."""

    name: str
    outputs: int
    inputs: int
    activation: str = "Identity"  # the name of torch's class
    subfolder: str | None = None  # if it is not among the model's own weights


@dataclass(frozen=True)
class PoolingSpec:
    """From a text to a vector, or to a score: all but the model in between."""

    modes: tuple[str, ...] = ("mean",)
    dense: tuple[DenseModule, ...] = ()
    normalize: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # texts to put first, by name
    default_prompt: str | None = None
    pools_prompt: bool = True
    lowercase: bool = False
    max_tokens: int | None = None
    # For a language model that is asked whether a document fits: the ids of "yes" and "no".
    answer_tokens: tuple[int, int] | None = None
    asks_question: bool = False  # it takes a pair inside Qwen3-Reranker's prompt


def read_modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the subfolder of each step in modules.json; none without that file."""
    path = folder / "modules.json"
    if not path.exists():
        return []
    try:
        modules = json.loads(path.read_bytes())
        return [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} is not a list of modules: {first_line(error)}") from None


def read_text_settings(folder: Path) -> PoolingSpec:
    """What is done to a text before the model sees it."""
    general = read_json(folder / "config_sentence_transformers.json", required=False)
    model = read_json(folder / "sentence_bert_config.json", required=False)
    tokenizer = read_json(folder / "tokenizer_config.json", required=False)
    return PoolingSpec(
        prompts={name: text or "" for name, text in (general.get("prompts") or {}).items()},
        default_prompt=general.get("default_prompt_name"),
        lowercase=bool(model.get("do_lower_case")),
        max_tokens=model.get("max_seq_length") or tokenizer.get("model_max_length"),
    )


def read_embedder(folder: Path) -> PoolingSpec:
    """Refuses steps that would be left out, or done in another order."""
    spec = read_text_settings(folder)
    modules = [module for module in read_modules(folder) if module[0] != "Dropout"]
    kinds = [kind for kind, _ in modules]
    if not set(kinds) <= set(_ORDER) or kinds != sorted(kinds, key=_ORDER.index):
        raise SetupError(
            f"its modules.json has {', '.join(kinds)}; only {', '.join(_ORDER)} can be served"
        )
    for kind, subfolder in modules:
        if kind == "Pooling":
            settings = read_json(folder / subfolder / "config.json")
            pools_prompt = settings.get("include_prompt", True)
            spec = replace(spec, modes=_modes(settings), pools_prompt=pools_prompt)
        elif kind == "Dense":
            spec = replace(spec, dense=(*spec.dense, _dense(folder, subfolder)))
        elif kind == "Normalize":
            spec = replace(spec, normalize=True)
    return spec


def _modes(settings: Mapping[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in _MODE_FLAGS.items() if settings.get(flag)]
    stated = settings.get("pooling_mode") or flagged or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := set(modes) - _MODE_FLAGS.keys():
        raise SetupError(f"its pooling is {min(unknown)!r}, not one of {', '.join(_MODE_FLAGS)}")
    return modes


def _dense(folder: Path, subfolder: str) -> DenseModule:
    path = folder / subfolder / "config.json"
    settings = read_json(path)
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise SetupError(f"its {subfolder} has a {activation}, not {', '.join(_ACTIVATIONS)}")
    if settings.get("use_residual"):
        raise SetupError(f"its {subfolder} has a residual connection, which cannot be served")
    if not {"out_features", "in_features"} <= settings.keys():
        raise SetupError(f"{path} lacks in_features or out_features")
    sizes = settings["out_features"], settings["in_features"]
    return DenseModule("linear", *sizes, activation, subfolder)
