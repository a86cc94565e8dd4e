"""What `gpu: auto` means on a cluster, and how far each GPU model may grow there."""

import math
from typing import NamedTuple

from serve_app.config import ModelConfig
from serve_app.errors import SetupError
from serve_app.planning.autoscaling import (
    autoscaling_config,
    job_capacity,
    min_replicas,
    must_fit_together,
)
from serve_app.planning.gpu_memory import GIB

# Ray does not tell which nodes its autoscaler could start, so a cluster that grows says so here.
NODE_GPUS = "TOKENRAY_NODE_GPUS"
_USUAL_GPU = 22 * GIB  # an L4 or an A10G
# By the least GiB of a card that a replica has. More streams than that would outgrow their cache.
_MAX_BATCHES = {64: 256, 36: 128, 20: 64}
_MAX_EXTRA_REPLICAS = 63  # Ray wants a number, even where the cluster's own limits decide


class Cluster(NamedTuple):
    """The GPUs that a cluster has, or can get."""

    node_gpus: float  # of the largest node
    total_gpus: float  # once it has grown all that it may
    is_mac: bool = False
    gpu_memory: int = 0  # the bytes of its smallest GPU, if that is known


def assign_gpus(models: list[ModelConfig], cluster: Cluster) -> list[ModelConfig]:
    """Settle each `gpu: auto`, and refuse what Ray would leave pending for ever."""
    models = [_with_batch_for_card(model, cluster) for model in _resolve_auto(models, cluster)]
    _check_fit(models, cluster)
    return _with_room_to_grow(models, cluster)


def assign_gpus_beside(
    models: list[ModelConfig], running: list[ModelConfig], cluster: Cluster
) -> list[ModelConfig]:
    """The same, for models that join others whose shares are settled and must not change."""
    fixed = [model.model_copy(update={"gpu": model.gpu_share}) for model in running]
    return assign_gpus([*fixed, *models], cluster)[len(fixed) :]


def _resolve_auto(models: list[ModelConfig], cluster: Cluster) -> list[ModelConfig]:
    """Models that name no share get equal parts of the whole GPUs that the others leave."""
    devices = ("auto",) if cluster.is_mac else ("auto", "cuda")
    automatic = [model for model in models if model.gpu is None and model.device in devices]
    if cluster.is_mac:
        return [model.with_automatic_mps() if model in automatic else model for model in models]
    reserved = sum(model.gpu_share * min_replicas(model) for model in models if model.gpu)
    free_gpus = cluster.total_gpus - math.ceil(round(reserved, 4))
    settings: dict[str, object] = {}
    if automatic and free_gpus >= 1:
        replicas = sum(_replicas_when_awake(model) for model in automatic)
        replicas_per_gpu = max(1, math.ceil(replicas / free_gpus))
        percent = max(1, 100 // replicas_per_gpu)
        settings = {"gpu": percent / 100}
    return [model.model_copy(update=settings) if model in automatic else model for model in models]


def _with_batch_for_card(model: ModelConfig, cluster: Cluster) -> ModelConfig:
    if model.compute_device != "cuda" or model.states_max_batch:
        return model
    gib = (cluster.gpu_memory or _USUAL_GPU) * min(1, model.gpu_share) / GIB
    sizes = [size for least, size in _MAX_BATCHES.items() if gib >= least]
    return model.model_copy(update={"max_batch": max(sizes, default=model.max_batch)})


def _check_fit(models: list[ModelConfig], cluster: Cluster) -> None:
    for model in models:
        if model.gpu_share > cluster.node_gpus:
            raise SetupError(
                f"model {model.name!r}: it asks for 'gpu: {model.gpu_share:g}', but no node has "
                f"more than {cluster.node_gpus:g} GPUs; if one can be started, set {NODE_GPUS}"
            )
    for description, replicas in must_fit_together(models):
        needed = gpus_to_pack([model.gpu_share for model in replicas])
        if needed > cluster.total_gpus:
            raise SetupError(
                f"{description} need {needed:g} GPUs together, "
                f"but the cluster has {cluster.total_gpus:g}; if it can grow, set {NODE_GPUS}"
            )


def _with_room_to_grow(models: list[ModelConfig], cluster: Cluster) -> list[ModelConfig]:
    """Unless they say otherwise, GPU models may grow into equal parts of the GPUs that are left."""
    growing = [m for m in models if m.gpu_share and "max_replicas" not in m.autoscaling]
    # A model that sleeps must find its GPU free when it wakes.
    reserved = sum(_footprint(model.gpu_share) * _replicas_when_awake(model) for model in models)
    spare_gpus = max(0, cluster.total_gpus - reserved)
    spare_per_model = spare_gpus / max(1, len(growing))
    return [_grown(model, spare_per_model) if model in growing else model for model in models]


def _grown(model: ModelConfig, spare_gpus: float) -> ModelConfig:
    scaling = autoscaling_config(model)
    if scaling.target_ongoing_requests >= job_capacity(model):
        return model  # its queue never gets long enough to ask for a second replica
    fitting = round(spare_gpus / _footprint(model.gpu_share), 4)
    extra_replicas = int(min(fitting, _MAX_EXTRA_REPLICAS))
    max_replicas = max(scaling.max_replicas, _replicas_when_awake(model) + extra_replicas)
    autoscaling = model.autoscaling | {"max_replicas": max_replicas}
    return model.model_copy(update={"autoscaling": autoscaling})


def _footprint(share: float) -> float:
    """A share, with what its like would leave unused: a GPU holds only two of 0.4."""
    if not 0 < share < 1:
        return share
    replicas_per_gpu = int(round(1 / share, 4))
    return 1 / replicas_per_gpu


def gpus_to_pack(shares: list[float]) -> float:
    """The fewest GPUs that could hold them. No fraction spans two, so some room is always lost."""
    for_large_shares = sum(math.ceil(share) for share in shares if share > 0.5)
    for_equal_shares = (_footprint(share) * shares.count(share) for share in set(shares))
    return round(max(sum(shares), for_large_shares, *for_equal_shares), 4)


def _replicas_when_awake(model: ModelConfig) -> int:
    return max(1, min_replicas(model))
