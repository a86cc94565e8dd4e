"""Which runner serves a model."""

import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from serve_app.errors import SetupError, first_line

if TYPE_CHECKING:  # the engine also runs where pydantic is not installed
    from serve_app.config import ModelConfig

# Fastest first. Named, not imported, since the last two bring torch with them.
BUILT_IN = {
    "fused": "serve_app.runners.fused.runner:FusedRunner",
    "paged": "serve_app.runners.paged.runner:PagedRunner",
    "generic": "serve_app.runners.generic.runner:GenericRunner",
}


def candidates(model: "ModelConfig", registered: Mapping[str, str]) -> list[str]:
    """The runners to try, in order. Of the texts that the model's name has, the longest wins."""
    if model.runner:
        if model.runner.lower() in BUILT_IN:
            return [BUILT_IN[model.runner.lower()]]
        if ":" not in model.runner:
            known = ", ".join(BUILT_IN)
            raise SetupError(f"runner {model.runner!r} is not {known} or a module:Class")
        return [model.runner]
    installed = {entry.name: entry.value for entry in entry_points(group="tokenray.runners")}
    for classes in (registered, installed):
        texts = [
            text for text in classes if text.lower() in f"{model.name}\n{model.source}".lower()
        ]
        if texts:
            return [classes[max(texts, key=len)]]
    return list(BUILT_IN.values())


def import_runner(path: str) -> type:
    try:
        runner: type = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(f"cannot import the runner {path!r}: {first_line(error)}") from None
    return runner
