"""The runners that there are, and those that a model's config allows."""

import logging
import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points

from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.types import ModelTask

logger = logging.getLogger(__name__)

# Named, not imported, since they bring Numba or torch with them.
FUSED = "serve_app.runners.vision:FusedRunner"
FUSED_GPU = "serve_app.runners.vision:FusedGpuRunner"
PAGED = "serve_app.runners.hf.paged:PagedRunner"
GENERIC = "serve_app.runners.hf.generic:GenericRunner"
T5 = "serve_app.runners.hf.t5:T5Runner"
POOLING = "serve_app.runners.hf.pooling:PoolingRunner"
BUILT_IN = {
    "fused": FUSED,
    "fused-gpu": FUSED_GPU,
    "paged": PAGED,
    "generic": GENERIC,
    "t5": T5,
    "pooling": POOLING,
}
T5_TYPES = ("t5", "mt5")  # of `model_type`


def candidates(
    config: EngineConfig,
    registered: Mapping[str, str],
    task: ModelTask = "generate",
    model_type: str | None = None,
) -> list[str]:
    """The runners to try, in order. Of the texts that the model's name has, the longest wins."""
    if config.runner:
        if config.runner.lower() in BUILT_IN:
            return [BUILT_IN[config.runner.lower()]]
        if ":" not in config.runner:
            known = ", ".join(BUILT_IN)
            raise SetupError(f"runner {config.runner!r} is not {known} or a module:Class")
        return [config.runner]
    native = FUSED if config.device == "cpu" else FUSED_GPU
    if task != "generate":  # plug-ins are chosen by a part of the name, which an embedder may share
        return [native, POOLING]
    installed = {entry.name: entry.value for entry in entry_points(group="tokenray.runners")}
    names = f"{config.name}\n{config.source}".lower()
    for classes in (registered, installed):
        if texts := [text for text in classes if text.lower() in names]:
            return [classes[max(texts, key=len)]]
    return [T5] if model_type in T5_TYPES else [native, PAGED, GENERIC]


def runner_name(path: str) -> str:
    """As the `runner` key has it."""
    return next((name for name, built_in in BUILT_IN.items() if built_in == path), path)


def refusal(model: str, path: str, reason: UnsupportedError) -> SetupError:
    """Log why a runner steps aside. Returns the error to raise if no other takes its place."""
    message = f"the {runner_name(path)} runner cannot serve it: {reason}"
    logger.info("%s: %s", model, message)
    return SetupError(message)


def import_runner(path: str) -> type:
    try:
        runner: type = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(f"cannot import the runner {path!r}: {first_line(error)}") from None
    return runner
