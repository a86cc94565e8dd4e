"""Asks Ray what the cluster has, and what it gave this replica. `planning` decides from that."""

import math
import os
import platform

import ray

from serve_app.deployments import ray_internals
from serve_app.errors import SetupError
from serve_app.planning.cores import Frontend, place_frontend
from serve_app.planning.eviction import Resources
from serve_app.planning.gpu_memory import GIB
from serve_app.planning.gpus import NODE_GPUS, Cluster
from serve_app.planning.machine import available_memory, gpu_memory
from serve_app.registry.preparing import Site


def survey_cluster() -> Cluster:
    if stated := os.environ.get(NODE_GPUS, "").strip():
        if not stated.isdecimal():
            raise SetupError(f"{NODE_GPUS} is {stated!r}, but must be a whole number")
        node_gpus = int(stated)
        return Cluster(node_gpus, math.inf if node_gpus else 0, gpu_memory=gpu_memory())
    gpus_by_node = [node.get("GPU", 0) for node in _node_resources()]
    is_mac = platform.system() == "Darwin" and platform.machine() == "arm64"
    return Cluster(max(gpus_by_node, default=0), sum(gpus_by_node), is_mac, gpu_memory())


def survey_frontend() -> Frontend:
    return place_frontend(_node_resources(), ray_internals.HEAD_RESOURCE, os.cpu_count() or 1)


def survey_cores() -> float:
    """The cores that models can reserve. There is no limit on a Ray that nodes may join."""
    if not ray_internals.is_local_ray():
        return math.inf
    return sum(node.get("CPU", 0) for node in _node_resources())


def survey_site(memory_gb: float | None) -> Site:
    cluster = survey_cluster()
    is_one_machine = len(_node_resources()) == 1 and not os.environ.get(NODE_GPUS)
    # On several machines, no sum says whether a model fits on the one that Ray picks.
    memory = available_memory() if is_one_machine else math.inf
    room = Resources(cluster.total_gpus, survey_cores(), memory_gb * GIB if memory_gb else memory)
    return Site(cluster, room, is_one_machine)


def pin_to_assigned_gpus() -> list[str]:
    """Hide every other GPU from this replica, even where Ray is set not to. Call before torch."""
    assigned: list[str] = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(assigned)
    return assigned


def _node_resources() -> list[dict[str, float]]:
    if not ray.is_initialized():
        return []
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [node["Resources"] for node in nodes if node["Alive"]]
