"""Where the ingress and the tokenizer run, and whether there are cores for the models."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import ray

from serve_app.config import ModelConfig
from serve_app.deployments.autoscaling import must_fit_together
from serve_app.deployments.status import is_local_ray
from serve_app.errors import SetupError

_FRONTEND, _HEAD = "tokenray_frontend", "node:__internal_head__"


class Frontend(NamedTuple):
    """The nodes that may hold streams. A worker that can vanish is not among them."""

    resource: str
    cores: float


def survey_frontend() -> Frontend:
    if marked := [node for node in node_resources() if _FRONTEND in node]:
        return Frontend(_FRONTEND, max(sum(node.get("CPU", 0) for node in marked), _own_cores()))
    return Frontend(_HEAD, _own_cores())


def check_cores(models: Sequence[ModelConfig]) -> None:
    """Refuse what Ray would leave pending for ever, on a Ray that cannot grow."""
    if not is_local_ray():
        return
    cores = sum(node.get("CPU", 0) for node in node_resources())
    for model in models:
        if (model.cpus or 0) > cores:
            raise SetupError(
                f"model {model.name!r}: it asks for 'cpus: {model.cpus:g}', "
                f"but this machine has {cores:g}"
            )
    for what, replicas in must_fit_together(models):
        if (needed := round(sum(model.cpus or 0 for model in replicas), 4)) > cores:
            raise SetupError(
                f"{what} need {needed:g} cpus together, "
                f"but this machine has {cores:g}; without 'cpus', models share the cores"
            )


def node_resources() -> list[dict[str, float]]:
    known = ray.nodes() if ray.is_initialized() else []  # type: ignore[no-untyped-call]
    return [node["Resources"] for node in known if node["Alive"]]


def _own_cores() -> float:
    """A head often offers Ray none of its cores, so that no task lands there."""
    head = next((node.get("CPU") for node in node_resources() if _HEAD in node), None)
    return head or os.cpu_count() or 1
