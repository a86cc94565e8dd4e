"""From a config to a bound Ray Serve application."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from ray import serve

from serve_app.catalog import ModelSpec, describe
from serve_app.config import Config, parse_config
from serve_app.deployments.autoscaling import autoscaling_config
from serve_app.deployments.gpus import Cluster, assign_gpus, survey_cluster
from serve_app.deployments.ingress import Ingress
from serve_app.deployments.replica import ModelReplica
from serve_app.deployments.tokenizer import TokenizerReplica
from serve_app.errors import SetupError, naming_model

_UNLIMITED = 100_000  # requests at once; the limits that count are each model's own
_DRAIN_S = 600.0  # Ray's 20 s would cut long streams when a replica is replaced


def build_application(args: Mapping[str, Any]) -> serve.Application:
    try:
        return bind(*describe_all(args, survey_cluster()))
    except SetupError as error:
        logging.getLogger("ray.serve").error("tokenray: %s", error)
        raise


def describe_all(
    args: Mapping[str, Any], cluster: Cluster | None = None
) -> tuple[Config, list[ModelSpec]]:
    config = parse_config(args)
    if cluster:
        config = config.model_copy(update={"models": assign_gpus(config.models, cluster)})
    return config, [describe(model, config.runners, config.limits) for model in config.models]


def bind(config: Config, specs: list[ModelSpec]) -> serve.Application:
    tokenizer = _deployment(TokenizerReplica, "tokenizer").bind(specs)
    models = [_bind_model(index, spec, tokenizer) for index, spec in enumerate(specs)]
    ingress = _deployment(serve.ingress()(Ingress), "ingress")
    application: serve.Application = ingress.bind(config, specs, models, tokenizer)
    return application


def _bind_model(index: int, spec: ModelSpec, tokenizer: Any) -> Any:
    config = spec.config
    with naming_model(config.name):
        autoscaling = autoscaling_config(config)
    return _deployment(
        ModelReplica,
        f"model-{index}-{re.sub(r'[^A-Za-z0-9.]+', '-', config.name)[-40:]}",
        ray_actor_options={"num_cpus": config.cpus or 0, "num_gpus": config.gpu_share},
        max_ongoing_requests=config.max_batch,
        autoscaling_config=autoscaling,
    ).bind(spec, tokenizer)


def _deployment(cls: type, name: str, **options: Any) -> Any:
    defaults: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": 0},
        "max_ongoing_requests": _UNLIMITED,
        "graceful_shutdown_timeout_s": _DRAIN_S,
        "max_constructor_retry_count": 2,
    }
    return serve.deployment(cls, name=name, **(defaults | options))
