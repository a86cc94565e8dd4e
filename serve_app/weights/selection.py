"""Which of a repository's files are worth fetching. Names are relative, with slashes."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

_SMALL_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".spm", ".tiktoken", ".py")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")  # in the order of preference
_USUAL_NAMES = ("model", "pytorch_model", "adapter_model")
_NOT_THE_MODEL = ("consolidated", "training_args", "optimizer")
# The top, further chat templates, and sentence-transformers' modules, such as 2_Dense.
_WANTED_FOLDER = re.compile(r"\.|additional_chat_templates|\d_[^/]*")


def small_files(names: Collection[str]) -> list[str]:
    """Settings, tokenizers, templates and code."""
    return [name for name in names if _wanted(name) and name.endswith(_SMALL_SUFFIXES)]


def possible_weights(names: Collection[str]) -> list[str]:
    return [name for name in names if _wanted(name) and name.endswith(_WEIGHT_SUFFIXES)]


def weight_files(names: Collection[str], folder: Path) -> list[str]:
    """One set of weights from each folder that has any. `folder` holds the small files."""
    paths = [PurePosixPath(name) for name in possible_weights(names)]
    chosen: list[str] = []
    for parent in sorted({path.parent for path in paths}):
        siblings = {path.name for path in paths if path.parent == parent}
        chosen += (str(parent / name) for name in _one_set(siblings, folder / parent))
    return chosen


def _wanted(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(_WANTED_FOLDER.fullmatch(str(path.parent))) and not name.startswith(_NOT_THE_MODEL)


def _one_set(names: set[str], folder: Path) -> list[str]:
    suffix = next(s for s in _WEIGHT_SUFFIXES if any(name.endswith(s) for name in names))
    every_set = sorted(name for name in names if name.endswith(suffix))
    if any(folder.glob("*.py")):  # a model's own code may read any of them
        return every_set
    stated = _setting(folder / "quantize_config.json", "model_file_base_name")
    for base in filter(None, (stated, *_USUAL_NAMES)):
        if f"{base}{suffix}" in names:
            return [f"{base}{suffix}"]
        shards = _setting(folder / f"{base}{suffix}.index.json", "weight_map")
        if isinstance(shards, dict) and (listed := names & {*map(str, shards.values())}):
            return sorted(listed)
    return every_set


def _setting(path: Path, key: str) -> Any:
    # Whoever loads the weights reports a damaged file.
    with suppress(OSError, ValueError, TypeError, KeyError):
        return json.loads(path.read_bytes())[key]
