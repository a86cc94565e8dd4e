"""A model's `autoscaling` block, as Ray's configuration."""

from pydantic import ValidationError
from ray.serve.config import AutoscalingConfig

from serve_app.config import ModelConfig, unknown_key
from serve_app.errors import SetupError, describe_invalid


def autoscaling_config(model: ModelConfig) -> AutoscalingConfig:
    given, known = model.autoscaling, list(AutoscalingConfig.model_fields)
    if unknown := [key for key in given if key not in known]:
        raise SetupError(f"autoscaling: {unknown_key(unknown[0], known)}")
    defaults = {
        "max_replicas": given.get("min_replicas") or 1,
        "target_ongoing_requests": max(1, model.max_batch // 2),
    }
    try:
        return AutoscalingConfig.model_validate(defaults | given)
    except ValidationError as error:
        raise SetupError(
            ": ".join(filter(None, ["autoscaling", *describe_invalid(error)]))
        ) from None
