"""Where the ingress and the tokenizer run, and whether there are cores for the models."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from serve_app.config import ModelConfig
from serve_app.errors import SetupError
from serve_app.planning.autoscaling import must_fit_together

FRONTEND_RESOURCE = "tokenray_frontend"


class Frontend(NamedTuple):
    """The nodes that may hold streams. A worker that can vanish is not among them."""

    resource: str  # the Ray resource that only they have
    cores: float
    nodes: int = 1


def place_frontend(
    nodes: Sequence[Mapping[str, float]], head_resource: str, machine_cores: int
) -> Frontend:
    """The nodes that are marked for it, or else the head. Each node is given by its resources."""
    # A head often offers Ray none of its cores, so that no task lands there.
    offered_by_head = _cores([node for node in nodes if head_resource in node])
    head_cores = offered_by_head or machine_cores
    if marked := [node for node in nodes if FRONTEND_RESOURCE in node]:
        return Frontend(FRONTEND_RESOURCE, max(_cores(marked), head_cores), len(marked))
    return Frontend(head_resource, head_cores)


def check_cores(models: Sequence[ModelConfig], cores: float) -> None:
    """Refuse what Ray would leave pending for ever on a machine with so many cores."""
    for model in models:
        if (model.cpus or 0) > cores:
            raise SetupError(
                f"model {model.name!r}: it asks for 'cpus: {model.cpus:g}', "
                f"but this machine has {cores:g}"
            )
    for description, replicas in must_fit_together(models):
        needed = round(sum(model.cpus or 0 for model in replicas), 4)
        if needed > cores:
            raise SetupError(
                f"{description} need {needed:g} cpus together, "
                f"but this machine has {cores:g}; without 'cpus', models share the cores"
            )


def _cores(nodes: Sequence[Mapping[str, float]]) -> float:
    return sum(node.get("CPU", 0) for node in nodes)
