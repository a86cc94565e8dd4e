"""Which files a GGUF source means: shards of a name, a quantization, or a model of Ollama's."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from serve_app.errors import SetupError
from serve_app.weights.files import read_json

OLLAMA_PREFIX = "ollama:"
_USUAL_QUANTIZATION = "Q4_K_M"  # as for llama.cpp and Ollama
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_OLLAMA_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*){0,2})(?::(\w[\w.-]*))?", re.ASCII)
_OLLAMA_LAYER = "application/vnd.ollama.image."


class Shard(NamedTuple):
    """One file, here or on the hub."""

    name: str
    size: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]


def shard_names(name: str) -> list[str]:
    """All of a model's files, from the name of any one."""
    if not (match := _SHARD.search(name)):
        return [name]
    numbers = range(1, max(1, int(match[2])) + 1)
    return [f"{name[: match.start()]}-{number:05}-of-{match[2]}.gguf" for number in numbers]


def choose(place: str, names: Collection[str], quantization: str | None) -> str:
    """The first shard of the model, among the files of a repository or a folder."""
    models = {
        _SHARD.sub(".gguf", name)[:-5]: shard_names(name)[0]
        for name in sorted(names)
        if name.lower().endswith(".gguf") and not _is_companion(name)
    }
    if not models:
        raise SetupError(f"{place} has no GGUF model")
    if len(models) == 1 and not quantization:
        return models.popitem()[1]
    wanted = quantization or _USUAL_QUANTIZATION
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
    found = [stem for stem in models if ending.search(stem)]
    # Beside NAME-Q4_K_M there may be NAME-UD-Q4_K_M, which is asked for as UD-Q4_K_M.
    starts = {stem: ending.sub("", stem) for stem in found}
    plainest = [stem for stem in found if all(s.startswith(starts[stem]) for s in starts.values())]
    if len(plainest) == 1:
        return models[plainest[0]]
    choices = ", ".join(models[stem] for stem in (found or list(models))[:30])
    problem = f"several files for {wanted}" if found else f"no file for {wanted}"
    raise SetupError(f"{place} has {problem}; name one of {choices}")


def ollama_store() -> Path:
    return Path(os.environ.get("OLLAMA_MODELS") or Path.home() / ".ollama" / "models")


def ollama_blob(source: str) -> Path:
    """The GGUF file of a model that Ollama has pulled on this machine."""
    if not (match := _OLLAMA_NAME.fullmatch(source.removeprefix(OLLAMA_PREFIX))):
        raise SetupError(f"{source!r} is not of the form ollama:NAME:TAG")
    store = ollama_store()
    parts = match[1].split("/")
    defaults = ["registry.ollama.ai", "library"][: 3 - len(parts)]
    manifest = store.expanduser().joinpath("manifests", *defaults, *parts, match[2] or "latest")
    if not os.path.isfile(manifest):  # noqa: PTH113 (which, unlike Path's, never raises)
        raise SetupError(
            f"Ollama's store in {store} has no {match[0]!r}; pull it with Ollama, or set "
            "OLLAMA_MODELS"
        )
    try:
        layers = [(layer["mediaType"], layer["digest"]) for layer in read_json(manifest)["layers"]]
        digests = [digest for kind, digest in layers if kind == f"{_OLLAMA_LAYER}model"]
        is_whole = len(digests) == 1 and re.fullmatch(r"sha256:[0-9a-f]{64}", digests[0])
    except (KeyError, TypeError):
        raise SetupError(f"{manifest} is not one of Ollama's manifests") from None
    if not is_whole:
        raise SetupError(f"Ollama's {match[0]!r} is not one GGUF file on this machine")
    if any(kind == f"{_OLLAMA_LAYER}adapter" for kind, _ in layers):
        raise SetupError(f"Ollama's {match[0]!r} has a GGUF adapter, which is not read")
    blob: Path = store.expanduser() / "blobs" / digests[0].replace(":", "-")
    return blob.absolute()


def _is_companion(name: str) -> bool:
    """A vision tower, or the statistics for quantizing."""
    file = PurePosixPath(name).name.lower()
    return "mmproj" in file or file.startswith("imatrix") or file.endswith("imatrix.gguf")
