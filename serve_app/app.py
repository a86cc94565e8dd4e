"""From a config to a bound Ray Serve application."""

import logging
import re
import zlib
from collections.abc import Mapping
from typing import Any

from ray import serve

from serve_app.catalog import ModelSpec, describe
from serve_app.config import Config, Limits, parse_config
from serve_app.deployments.ingress import Ingress
from serve_app.deployments.replica import ModelReplica
from serve_app.deployments.resources import survey_cluster, survey_cores, survey_frontend
from serve_app.deployments.router import Router
from serve_app.deployments.tokenizer import TokenizerReplica
from serve_app.errors import SetupError, naming_model
from serve_app.planning.autoscaling import autoscaling_config, frontend_autoscaling
from serve_app.planning.cores import check_cores
from serve_app.planning.gpus import Cluster, assign_gpus

_UNLIMITED = 100_000  # requests at once; the limits that count are each model's own


def build_application(args: Mapping[str, Any]) -> serve.Application:
    try:
        return bind(*describe_all(args, survey_cluster()))
    except SetupError as error:
        logging.getLogger("ray.serve").error("tokenray: %s", error)
        raise


def describe_all(
    args: Mapping[str, Any], cluster: Cluster | None = None
) -> tuple[Config, list[ModelSpec]]:
    """The config, and each model's spec. With a cluster, GPUs are assigned on it first."""
    config = parse_config(args)
    if cluster:
        config = config.model_copy(update={"models": assign_gpus(config.models, cluster)})
    return config, [describe(model, config.runners, config.limits) for model in config.models]


def bind(config: Config, specs: list[ModelSpec]) -> serve.Application:
    frontend = survey_frontend()
    limits = config.limits

    def on_frontend(cls: type, name: str, target_requests: int, **options: Any) -> Any:
        return _deployment(
            cls,
            name,
            limits,
            ray_actor_options={"num_cpus": 0, "resources": {frontend.resource: 0.001}},
            max_ongoing_requests=_UNLIMITED,
            autoscaling_config=frontend_autoscaling(frontend.cores, target_requests),
            **options,
        )

    tokenizer = on_frontend(
        TokenizerReplica, "tokenizer", target_requests=4, **_quick_health_checks(limits)
    ).bind(specs)
    models = [_model(spec).bind(spec, tokenizer) for spec in specs]
    check_cores(config.models, survey_cores())
    ingress = on_frontend(serve.ingress()(Ingress), "ingress", target_requests=512)
    application: serve.Application = ingress.bind(config, specs, models, tokenizer)
    return application


def _model(spec: ModelSpec) -> Any:
    config = spec.config
    with naming_model(config.name):
        autoscaling = autoscaling_config(config)
    queue = {"model": config.name, "max_batch": config.max_batch, "max_queue": config.max_queue}
    return _deployment(
        ModelReplica,
        _deployment_name(config.name),
        spec.limits,
        ray_actor_options={"num_cpus": config.cpus or 0, "num_gpus": config.gpu_share},
        max_ongoing_requests=config.max_batch,
        autoscaling_config=autoscaling,
        request_router_config={"request_router_class": Router, "request_router_kwargs": queue},
        **_quick_health_checks(spec.limits),
    )


def _quick_health_checks(limits: Limits) -> dict[str, float]:
    """Ray replaces a replica only once a check has failed. Not for the ingress: it has streams."""
    return {"health_check_period_s": 1, "health_check_timeout_s": limits.stall_s}


def _deployment_name(model: str) -> str:
    """It depends on no other model, so that waiting jobs outlast a change to the list."""
    plain = re.sub(r"[^A-Za-z0-9.]+", "-", model)[-40:]
    if plain == model:
        return f"model-{model}"
    return f"model-{plain}-{zlib.crc32(model.encode()):08x}"


def _deployment(cls: type, name: str, limits: Limits, **options: Any) -> Any:
    return serve.deployment(
        cls,
        name=name,
        graceful_shutdown_timeout_s=limits.drain_s,
        max_constructor_retry_count=2,
        **options,
    )
