"""When each deployment gains and loses replicas.

Ray's policy does the deciding. What it counts is the queue's length: jobs that replicas have
accepted, and those that wait in the ingresses' routers. Only Ray's schema is used here.
"""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError
from ray.serve.config import AutoscalingConfig

from serve_app.config import ModelConfig, unknown_key
from serve_app.errors import SetupError, invalid_value, naming_model

# Making an AutoscalingConfig changes a global of cloudpickle's, and fails beside a second thread.
CONFIG_LOCK = threading.RLock()

# Ray's own defaults take 40 s and more to answer a backlog.
_QUICK_TIMING = {
    "metrics_interval_s": 0.5,
    "look_back_period_s": 2,
    "upscale_delay_s": 1,
    "downscale_delay_s": 300,
}
_CORES_PER_FRONTEND_REPLICA = 4


class ReplicaSet(NamedTuple):
    """Replicas that must be able to run at the same time."""

    description: str  # for messages
    replicas: list[ModelConfig]  # a model appears once for each of its replicas


def autoscaling_config(model: ModelConfig) -> AutoscalingConfig:
    """The model's `autoscaling` keys, checked, over our defaults."""
    given = model.autoscaling
    known = list(AutoscalingConfig.model_fields)
    for key in given:
        if key not in known:
            raise SetupError(f"autoscaling: {unknown_key(key, known)}")
    defaults = {
        "max_replicas": given.get("initial_replicas") or given.get("min_replicas") or 1,
        "target_ongoing_requests": max(1, model.max_batch // 2),
    }
    config = _validated(defaults | given)
    if config.min_replicas == config.max_replicas:
        return config
    config = _validated(defaults | _QUICK_TIMING | given)
    capacity = job_capacity(model)
    if config.max_replicas > 1 and config.target_ongoing_requests >= capacity:
        raise SetupError(
            f"autoscaling: target_ongoing_requests must be below {capacity}, which is max_batch "
            "plus max_queue; more requests than that are refused, so it would never scale up"
        )
    return config


def job_capacity(model: ModelConfig) -> int:
    """How many jobs a model with one replica holds before it refuses more."""
    return model.max_batch + model.max_queue


def min_replicas(model: ModelConfig) -> int:
    with naming_model(model.name):
        return autoscaling_config(model).min_replicas


def must_fit_together(models: Sequence[ModelConfig]) -> Iterator[ReplicaSet]:
    """The replicas that always run, and those with each sleeping model. Sleepers can alternate."""
    always_on = [model for model in models for _ in range(min_replicas(model))]
    yield ReplicaSet("the models' min_replicas", always_on)
    for model in models:
        if model not in always_on:
            description = f"one replica of {model.name!r} and the others' min_replicas"
            yield ReplicaSet(description, [*always_on, model])


def frontend_autoscaling(
    cores: float, nodes: int, target_requests: int, **more: Any
) -> AutoscalingConfig:
    """For the ingress and the tokenizer. On few cores, a second would only slow the models.

    Serve spreads replicas over the nodes, so each node starts with one.
    """
    settings: dict[str, Any] = {
        "min_replicas": nodes,
        "max_replicas": max(nodes, int(cores // _CORES_PER_FRONTEND_REPLICA)),
        "target_ongoing_requests": target_requests,
        "upscale_delay_s": 10,
    }
    return AutoscalingConfig(**settings | more)


def _validated(settings: dict[str, Any]) -> AutoscalingConfig:
    try:
        with CONFIG_LOCK:
            return AutoscalingConfig.model_validate(settings)
    except ValidationError as error:
        raise SetupError(invalid_value("autoscaling", error)) from None
