"""The file that keeps the models which were added through the API."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from serve_app.config import ModelConfig, parse_entry
from serve_app.errors import SetupError, first_line
from serve_app.weights.files import read_json

FORMAT = 1


class Added(NamedTuple):
    """An entry that came through the API."""

    entry: ModelConfig
    replaces: ModelConfig | None  # the config's entry of that name, at the time


def default_path(application: str, port: int) -> Path:
    """With the port, so that two servers on a machine keep apart."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "tokenray" / f"models-{application}-{port}.json"


def read_added(path: Path) -> dict[str, Added]:
    """By name. A file that cannot be understood is an error: the next change would replace it."""
    if not path.exists():
        return {}
    content = read_json(path)
    if content.get("format") != FORMAT:
        found = content.get("format")
        raise SetupError(f"{path} has format {found!r}, and this Tokenray reads only {FORMAT}")
    try:
        added = [
            Added(parse_entry(item["entry"]), item["replaces"] and parse_entry(item["replaces"]))
            for item in content["models"]
        ]
    except (SetupError, LookupError, TypeError) as error:
        raise SetupError(f"{path} is damaged: {first_line(error)}") from None
    return {item.entry.name: item for item in added}


def write_added(path: Path, added: Mapping[str, Added]) -> None:
    """Whole or not at all."""
    models = [
        {"entry": as_json(entry), "replaces": replaces and as_json(replaces)}
        for entry, replaces in added.values()
    ]
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="ascii") as file:
            json.dump({"format": FORMAT, "models": models}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise SetupError(f"cannot write the state_file {path}: {error.strerror}") from None


def still_standing(added: Mapping[str, Added], config: Sequence[ModelConfig]) -> dict[str, Added]:
    """The later word wins: an added entry gives way once the config's of its name has changed."""
    configured = {model.name: model for model in config}
    return {
        name: item for name, item in added.items() if is_same(item.replaces, configured.get(name))
    }


def is_same(one: ModelConfig | None, other: ModelConfig | None) -> bool:
    """Whether or not they spell their defaults out."""
    return (one and one.model_dump()) == (other and other.model_dump())


def as_json(entry: ModelConfig) -> dict[str, Any]:
    return {"name": entry.name} | entry.model_dump(mode="json", exclude_unset=True)
