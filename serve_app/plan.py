"""Deciding a model's runner, device and memory. A replica and `tokenray check` both ask here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from serve_app.backends.torch.sharding import Shard
from serve_app.description import ModelDescription
from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError, UnsupportedError
from serve_app.models.graph import Graph
from serve_app.models.registry import family_for
from serve_app.planning.gpu_memory import GIB, check_shard_fits, place_layers
from serve_app.planning.memory import check_weights_fit, stated_dtype, tied_head_bytes, weight_bytes
from serve_app.runners.registry import FUSED, FUSED_GPU, GENERIC, PAGED, POOLING, T5, refusal
from serve_app.weights.headers import read_headers
from serve_app.weights.tensors import Header, has_packed_weights

_SLICES = 100  # they stand in for the layers, whose sizes only loading tells


class Machine(NamedTuple):
    """The memory that a model could have, in bytes."""

    free_memory: int
    gpu_memories: Sequence[int] = ()  # each CUDA GPU's total
    has_float8: bool = True  # unless its GPUs are known to lack FP8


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
    check_float8(config, machine)
    size = _size_with_draft(description)
    if size and config.device == "cpu" and runners[0] in (PAGED, GENERIC, T5):
        size += tied_head_bytes(config, description.config_json, _headers(description) or {})
    lacks_gpus = config.device == "cuda" and len(machine.gpu_memories) < config.gpu_share
    if size is None or lacks_gpus:
        return ModelPlan(runners, config.device, size, fits=None)
    try:
        _check_fit(description, size, machine, replicas)
        if config.device == "cuda":
            _check_host(description, runners, machine)
    except SetupError as error:
        return ModelPlan(runners, config.device, size, fits=False, problem=str(error))
    return ModelPlan(runners, config.device, size, fits=True)


def check_float8(config: EngineConfig, machine: Machine) -> None:
    """A checkpoint that is stored in FP8 needs no such GPU, since its weights are only unpacked."""
    if (key := config.float8_key) and not (config.device == "cuda" and machine.has_float8):
        raise SetupError(
            f"'{key}: fp8' needs an NVIDIA GPU of compute capability 8.9 or more, such as an L4 or "
            f"an H100; leave '{key}' out"
        )


def usable_runners(description: ModelDescription) -> list[str]:
    check_float8(description.engine_config, Machine(free_memory=0))  # as far as the config tells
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
    config = description.engine_config
    if config.tensor_parallel and config.device == "cpu":  # torch holds floats as it computes
        config = replace(config, dtype="float32")
    headers = _headers(description)
    return None if headers is None else weight_bytes(config, description.config_json, headers)


def _headers(description: ModelDescription) -> Mapping[str, Header] | None:
    on_gpu = description.engine_config.device != "cpu"
    return read_headers(description.files, description.config_json, on_gpu)


def _check_runner(path: str, description: ModelDescription) -> None:
    config = description.engine_config
    if path == FUSED and config.device != "cpu":
        raise UnsupportedError("it computes on a CPU only")
    if path != FUSED_GPU and config.float8_key:
        raise UnsupportedError(f"only fused-gpu has '{config.float8_key}: fp8'")
    if path != FUSED_GPU and config.tensor_parallel:
        raise UnsupportedError("only fused-gpu has 'tensor_parallel'")
    if config.tensor_parallel:
        _first_shard(description)
    task = description.card.task
    if path in ((POOLING,) if task == "generate" else (PAGED, GENERIC, T5)):
        raise UnsupportedError(f"its task is {task}")
    if path in (FUSED, FUSED_GPU):
        family_for(description.config_json, generates=task == "generate")
    if path == PAGED and (description.card.encoder_decoder or description.sees_images):
        raise UnsupportedError("it has an encoder")


def _first_shard(description: ModelDescription) -> Shard:
    """The largest one. Raises SetupError if the ranks cannot share the model."""
    try:
        graph = Graph(family_for(description.config_json))
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}; no other has 'tensor_parallel'") from None
    return Shard(graph, 0, description.engine_config.rank_count)


def _size_with_draft(description: ModelDescription) -> int | None:
    size = loaded_size(description)
    draft = description.used_draft
    draft_size = loaded_size(draft) if draft else 0
    return None if size is None or draft_size is None else size + draft_size


def _check_fit(description: ModelDescription, size: int, machine: Machine, replicas: int) -> None:
    config = description.engine_config
    totals = machine.gpu_memories[: max(1, int(config.gpu_share))]
    if config.device != "cuda":
        check_weights_fit(config, size * replicas, machine.free_memory)
    elif config.tensor_parallel:
        check_shard_fits(_first_rank_bytes(description, size), totals)
    else:
        place_layers([size // _SLICES] * _SLICES, 0, totals, config.gpu_share, config.gpu_split)


def _first_rank_bytes(description: ModelDescription, size: int) -> int:
    """A part of the layers and of the head, and all of the embedding and of a draft."""
    config = description.engine_config
    graph = _first_shard(description).graph
    itemsize = 4 if config.dtype == "float32" else 2
    tables = sum(table.rows * table.width for table in graph.token_tables) * itemsize
    own = loaded_size(description) or size
    shared = own if graph.head and graph.head.tied else own - tables
    return shared // config.rank_count + tables + size - own


def _check_host(description: ModelDescription, runners: list[str], machine: Machine) -> None:
    """On their way to a GPU, weights pass through the host's memory."""
    config = description.engine_config
    headers = _headers(description) or {}
    if runners == [FUSED_GPU]:
        # Each rank holds one tensor at a time: as it is stored, and as it is converted.
        largest = max((header.size * header.bits / 8 for header in headers.values()), default=0)
        needed = int(2 * largest) * config.rank_count
    else:  # transformers builds a whole model, and only what it leaves as stored stays on disk
        dtype = config.gpu_dtype(stated_dtype(description.config_json))
        is_packed = config.quantize != "none" or has_packed_weights(headers)
        changed = {n: h for n, h in headers.items() if is_packed or str(h.float_type) != dtype}
        needed = weight_bytes(config, description.config_json, changed)
    if needed > machine.free_memory:
        raise SetupError(
            f"loading it takes {needed / GIB:.1f} GiB of the host's memory, but "
            f"{machine.free_memory / GIB:.1f} are free; choose a machine with more"
        )
