"""What GPUs the cluster has or can get, and what `gpu: auto` means on it."""

import math
import os
import platform
from typing import NamedTuple

import ray

from serve_app.config import ModelConfig
from serve_app.deployments.autoscaling import autoscaling_config
from serve_app.errors import SetupError, naming_model

# Ray does not tell which nodes its autoscaler could start, so a cluster that grows says so here.
NODE_GPUS = "TOKENRAY_NODE_GPUS"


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
    if not ray.is_initialized():
        return Cluster(0, 0, is_mac)
    known = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = [node["Resources"].get("GPU", 0) for node in known if node["Alive"]]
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
    if (needed := round(sum(map(_reserved, models)), 4)) > cluster.total_gpus:
        raise SetupError(
            f"the models' min_replicas need {needed:g} GPUs together, "
            f"but the cluster has {cluster.total_gpus:g}; if it can grow, set {NODE_GPUS}"
        )
    return models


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
