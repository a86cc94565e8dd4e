"""What GPUs the cluster has or can get, and what `gpu: auto` means on it."""

import math
import os
import platform
from typing import NamedTuple

import ray

from serve_app.config import ModelConfig
from serve_app.deployments.autoscaling import autoscaling_config, must_fit_together
from serve_app.deployments.cores import node_resources
from serve_app.errors import SetupError, naming_model

# Ray does not tell which nodes its autoscaler could start, so a cluster that grows says so here.
NODE_GPUS = "TOKENRAY_NODE_GPUS"
_MOST_EXTRA_REPLICAS = 63  # Ray wants a number, even where the cluster's own limits decide


class Cluster(NamedTuple):
    node_gpus: float  # of the largest node
    total_gpus: float  # once it has grown all that it may
    is_mac: bool = False


def survey_cluster() -> Cluster:
    is_mac = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    if stated := os.environ.get(NODE_GPUS, "").strip():
        if not stated.isdecimal():
            raise SetupError(f"{NODE_GPUS} is {stated!r}, but must be a whole number")
        return Cluster(int(stated), math.inf if int(stated) else 0)
    nodes = [node.get("GPU", 0) for node in node_resources()]
    return Cluster(max(nodes, default=0), sum(nodes), is_mac)


def assign_gpus(models: list[ModelConfig], cluster: Cluster) -> list[ModelConfig]:
    """Settle each `gpu: auto`, and refuse what Ray would leave pending for ever."""
    automatic = [m for m in models if m.gpu is None and m.device in ("auto", "cuda")]
    if cluster.is_mac:
        automatic = [model for model in automatic if model.device == "auto"]
    stated = sum(_reserved(model) for model in models if model.gpu)
    free = cluster.total_gpus - math.ceil(round(stated, 4))
    settings: dict[str, object] = {}
    if automatic and cluster.is_mac:
        settings = {"device": "mps"}
    elif automatic and free >= 1:
        replicas = sum(max(1, _least_replicas(model)) for model in automatic)
        neighbours = max(1, math.ceil(replicas / free))
        settings = {"gpu": max(1, 100 // neighbours) / 100}
    models = [m.model_copy(update=settings) if m in automatic else m for m in models]
    for model in models:
        if model.gpu_share > cluster.node_gpus:
            raise SetupError(
                f"model {model.name!r}: it asks for 'gpu: {model.gpu_share:g}', but no node has "
                f"more than {cluster.node_gpus:g} GPUs; if one can be started, set {NODE_GPUS}"
            )
    for what, together in must_fit_together(models):
        if (needed := _gpus_to_pack([m.gpu_share for m in together])) > cluster.total_gpus:
            raise SetupError(
                f"{what} need {needed:g} GPUs together, "
                f"but the cluster has {cluster.total_gpus:g}; if it can grow, set {NODE_GPUS}"
            )
    return _with_room_to_grow(models, cluster)


def _with_room_to_grow(models: list[ModelConfig], cluster: Cluster) -> list[ModelConfig]:
    """Unless they say otherwise, GPU models may grow into equal parts of the GPUs that are left."""
    growing = [m for m in models if m.gpu_share and "max_replicas" not in m.autoscaling]
    # A model that sleeps must find its place free when it wakes.
    kept = sum(_footprint(m.gpu_share) * max(1, _least_replicas(m)) for m in models)
    spare = max(0, cluster.total_gpus - kept) / max(1, len(growing))

    def grown(model: ModelConfig) -> ModelConfig:
        usual = autoscaling_config(model)
        if usual.target_ongoing_requests >= model.max_batch + model.max_queue:
            return model
        more = int(min(round(spare / _footprint(model.gpu_share), 4), _MOST_EXTRA_REPLICAS))
        most = max(usual.max_replicas, max(1, usual.min_replicas) + more)
        return model.model_copy(update={"autoscaling": model.autoscaling | {"max_replicas": most}})

    return [grown(model) if model in growing else model for model in models]


def _footprint(share: float) -> float:
    """A share, with what its like would leave unused: a GPU holds only two of 0.4."""
    return 1 / int(round(1 / share, 4)) if 0 < share < 1 else share


def _gpus_to_pack(shares: list[float]) -> float:
    """The fewest GPUs that could hold them. No fraction spans two, so some room is always lost."""
    apart = sum(math.ceil(share) for share in shares if share > 0.5)
    alike = (_footprint(share) * shares.count(share) for share in set(shares))
    return round(max(sum(shares), apart, *alike), 4)


def pin_to_assigned_gpus() -> list[str]:
    """Hide every other GPU from this replica, even where Ray is set not to. Call before torch."""
    assigned: list[str] = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(assigned)
    return assigned


def _reserved(model: ModelConfig) -> float:
    return model.gpu_share * _least_replicas(model)


def _least_replicas(model: ModelConfig) -> int:
    with naming_model(model.name):
        return autoscaling_config(model).min_replicas
