"""What an entry may ask for when it comes through the API, and not from the operator's config."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from serve_app.catalog import is_template_path
from serve_app.config import Config, ModelConfig
from serve_app.errors import ForbiddenError
from serve_app.runners.registry import BUILT_IN
from serve_app.weights.buckets import is_remote
from serve_app.weights.gguf.sources import OLLAMA_PREFIX, ollama_store

# With, perhaps, a file in the repository or a quantization after it. No part starts with a dot.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*(:[\w.-]+)?", re.ASCII)
_SOURCES_OF_CODE = ("source", "revision", "tokenizer", "draft")


def check_allowed(entry: ModelConfig, config: Config, configured: ModelConfig | None) -> None:
    """Raises ForbiddenError. `configured` is the config's entry of that name, whose rights stay."""
    granted = configured or ModelConfig(source=entry.name)
    has_same_code = all(getattr(entry, key) == getattr(granted, key) for key in _SOURCES_OF_CODE)
    if entry.trust_remote_code and not (granted.trust_remote_code and has_same_code):
        raise _only_in_the_config("switch on", "trust_remote_code")
    if entry.runner not in (None, granted.runner, *BUILT_IN):
        raise _only_in_the_config("name a class in", "runner")
    if entry.autoscaling.get("policy") not in (None, granted.autoscaling.get("policy")):
        raise _only_in_the_config("name a function in", "autoscaling.policy")
    if set(entry.image_hosts) - set(granted.image_hosts):
        raise _only_in_the_config("add to", "image_hosts")
    known = set(_locations(configured)) if configured else set()
    for field, location in _locations(entry):
        if (field, location) not in known:
            _check_location(field, location, config)


def _locations(entry: ModelConfig) -> Iterator[tuple[str, str]]:
    """All that would be read, each with its key."""
    yield "source", entry.source
    if entry.tokenizer:
        yield "tokenizer", entry.tokenizer
    if entry.draft:
        yield "draft", entry.draft
    if entry.chat_template and is_template_path(entry.chat_template):
        yield "chat_template", entry.chat_template
    for source in entry.adapters.values():
        yield "adapters", source


def _check_location(field: str, location: str, config: Config) -> None:
    if is_remote(location):
        if not any(_is_in_bucket(location, bucket) for bucket in config.model_buckets):
            raise _outside(field, location, "model_buckets")
        return
    if field != "chat_template":
        if location.startswith(OLLAMA_PREFIX):  # it is read in place
            location = str(ollama_store())
        elif _is_hub_name(location):
            return
    if not any(_is_in_folder(location, folder) for folder in config.model_folders):
        raise _outside(field, location, "model_folders")


def _is_hub_name(location: str) -> bool:
    """A folder of the same name, where the server was started, would be read in its place."""
    is_gguf = location.lower().endswith(".gguf")  # its other shards are read too
    local = Path(location).parent if is_gguf else location
    return bool(_HUB_NAME.fullmatch(location)) and not os.path.lexists(local)


def _is_in_bucket(url: str, bucket: str) -> bool:
    return ".." not in url.split("/") and f"{url}/".startswith(f"{bucket.rstrip('/')}/")


def _is_in_folder(location: str, folder: str) -> bool:
    try:
        return Path(location).expanduser().resolve().is_relative_to(_resolved(folder))
    except (OSError, RuntimeError, ValueError):  # too long, `~nobody`, or a null character
        return False


def _resolved(folder: str) -> Path:
    return Path(folder).expanduser().resolve()


def _only_in_the_config(action: str, field: str) -> ForbiddenError:
    return ForbiddenError(f"Only the server's config can {action} '{field}'.", field)


def _outside(field: str, location: str, key: str) -> ForbiddenError:
    problem = f"'{field}' is in {location[:200]!r}, which is outside the server's '{key}'."
    return ForbiddenError(problem, field)
