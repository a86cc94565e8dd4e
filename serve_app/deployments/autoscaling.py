"""When each deployment gains and loses replicas.

Ray's policy does the deciding. What it counts is the queue's length: jobs that replicas have
accepted, and those that wait in the ingresses' routers.
"""

from collections.abc import Iterator, Sequence

from pydantic import ValidationError
from ray.serve.config import AutoscalingConfig

from serve_app.config import ModelConfig, unknown_key
from serve_app.errors import SetupError, describe_invalid

# Ray's own defaults take 40 s and more to answer a backlog.
_QUICK = {
    "metrics_interval_s": 0.5,
    "look_back_period_s": 2,
    "upscale_delay_s": 1,
    "downscale_delay_s": 300,
}
_CORES_PER_FRONTEND = 4


def autoscaling_config(model: ModelConfig) -> AutoscalingConfig:
    given, known = model.autoscaling, list(AutoscalingConfig.model_fields)
    if unknown := [key for key in given if key not in known]:
        raise SetupError(f"autoscaling: {unknown_key(unknown[0], known)}")
    defaults = {
        "max_replicas": given.get("initial_replicas") or given.get("min_replicas") or 1,
        "target_ongoing_requests": max(1, model.max_batch // 2),
    }
    try:
        config = AutoscalingConfig.model_validate(defaults | given)
        if config.min_replicas == config.max_replicas:
            return config
        config = AutoscalingConfig.model_validate(defaults | _QUICK | given)
    except ValidationError as error:
        raise SetupError(
            ": ".join(filter(None, ["autoscaling", *describe_invalid(error)]))
        ) from None
    most = model.max_batch + model.max_queue
    if config.max_replicas > 1 and config.target_ongoing_requests >= most:
        raise SetupError(
            f"autoscaling: target_ongoing_requests must be below {most}, which is max_batch plus "
            "max_queue; more requests than that are refused, so it would never scale up"
        )
    return config


def must_fit_together(models: Sequence[ModelConfig]) -> Iterator[tuple[str, list[ModelConfig]]]:
    """Sets of replicas, each with words for it. Sleeping models may take turns in one place."""
    always = [model for model in models for _ in range(autoscaling_config(model).min_replicas)]
    yield "the models' min_replicas", always
    for model in models:
        if model not in always:
            yield f"one replica of {model.name!r} and the others' min_replicas", [*always, model]


def frontend_autoscaling(cores: float, target_requests: int) -> AutoscalingConfig:
    """For the ingress and the tokenizer. On few cores, a second would only slow the models."""
    return AutoscalingConfig(
        max_replicas=max(1, int(cores // _CORES_PER_FRONTEND)),
        target_ongoing_requests=target_requests,
        upscale_delay_s=10,
    )
