"""Deciding a model's runner, device and memory. A replica and `tokenray check` both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serve_app.description import ModelDescription
from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError, UnsupportedError
from serve_app.models.registry import family_for
from serve_app.planning.gpu_memory import place_layers
from serve_app.planning.memory import check_weights_fit, weight_bytes
from serve_app.runners.registry import FUSED, FUSED_GPU, GENERIC, PAGED, POOLING, T5, refusal
from serve_app.weights.headers import read_headers

_SLICES = 100  # they stand in for the layers, whose sizes only loading tells


class Machine(NamedTuple):
    """The memory that a model could have, in bytes."""

    free_memory: int
    gpu_memories: Sequence[int] = ()  # each CUDA GPU's total


@dataclass(frozen=True)
class ModelPlan:
    """How a model is to be served on a machine."""

    runners: list[str]  # import paths, in the order to try; several if only loading can tell
    device: str
    weight_bytes: int | None  # with its draft's; None if they are not here, nor told by the hub
    fits: bool | None  # None if their size is unknown, or the GPUs are on other nodes
    problem: str | None = None  # why they do not fit


def plan_model(description: ModelDescription, machine: Machine, replicas: int = 1) -> ModelPlan:
    """Raises SetupError if no runner can serve the model. Downloads no weights."""
    config = description.engine_config
    runners = usable_runners(description)
    size = _size_with_draft(description)
    lacks_gpus = config.device == "cuda" and len(machine.gpu_memories) < config.gpu_share
    if size is None or lacks_gpus:
        return ModelPlan(runners, config.device, size, fits=None)
    try:
        _check_fit(config, size, machine, replicas)
    except SetupError as error:
        return ModelPlan(runners, config.device, size, fits=False, problem=str(error))
    return ModelPlan(runners, config.device, size, fits=True)


def usable_runners(description: ModelDescription) -> list[str]:
    usable = []
    for path in description.runners:
        try:
            _check_runner(path, description)
        except UnsupportedError as error:
            last_refusal = refusal(description.card.name, path, error)
            continue
        if path in (FUSED, FUSED_GPU):  # config.json tells all that these need
            return [path]
        usable.append(path)
    if not usable:
        raise last_refusal
    return usable


def loaded_size(description: ModelDescription) -> int | None:
    on_gpu = description.engine_config.device != "cpu"
    headers = read_headers(description.files, description.config_json, on_gpu)
    if headers is None:
        return None
    return weight_bytes(description.engine_config, description.config_json, headers)


def _check_runner(path: str, description: ModelDescription) -> None:
    if path == FUSED and description.engine_config.device != "cpu":
        raise UnsupportedError("it computes on a CPU only")
    task = description.card.task
    if path in ((POOLING,) if task == "generate" else (PAGED, GENERIC, T5)):
        raise UnsupportedError(f"its task is {task}")
    if path in (FUSED, FUSED_GPU):
        family_for(description.config_json, generates=task == "generate")
    if path == PAGED and (description.card.encoder_decoder or description.sees_images):
        raise UnsupportedError("it has an encoder")


def _size_with_draft(description: ModelDescription) -> int | None:
    size = loaded_size(description)
    draft = description.used_draft
    draft_size = loaded_size(draft) if draft else 0
    return None if size is None or draft_size is None else size + draft_size


def _check_fit(config: EngineConfig, size: int, machine: Machine, replicas: int) -> None:
    if config.device != "cuda":
        check_weights_fit(config, size * replicas, machine.free_memory)
        return
    totals = machine.gpu_memories[: max(1, int(config.gpu_share))]
    place_layers([size // _SLICES] * _SLICES, 0, totals, config.gpu_share, config.gpu_split)
