"""From a config to the front application: the ingress, the tokenizer and the manager.

The manager then deploys each model as an application of its own.
"""

import logging
import uuid
from collections.abc import Mapping
from typing import Any

from ray import serve

from serve_app.catalog import ModelSpec, describe
from serve_app.config import Config, parse_config
from serve_app.deployments.applications import deployment, quick_health_checks
from serve_app.deployments.forwarding import INGRESS
from serve_app.deployments.ingress import Ingress
from serve_app.deployments.manager import Build, Manager
from serve_app.deployments.ray_internals import HEAD_RESOURCE
from serve_app.deployments.resources import survey_cluster, survey_frontend, survey_site
from serve_app.deployments.tokenizer_replica import TokenizerReplica, needs_torch
from serve_app.errors import SetupError
from serve_app.planning.autoscaling import frontend_autoscaling
from serve_app.planning.cores import check_cores
from serve_app.planning.gpus import Cluster, assign_gpus
from serve_app.registry.reports import SYNC_PERIOD_S
from serve_app.registry.revision import make_revision

_UNLIMITED = 100_000  # requests at once; the limits that count are each model's own
_NEVER_S = 1e9
_HEALTH_CHECK_S = 4  # a process of the front end is replaced after three times this long a freeze
# Long enough for the last polls to end, or Ray would kill it before its destructor has run.
_MANAGER_DRAIN_S = 2 * SYNC_PERIOD_S


def build_application(args: Mapping[str, Any]) -> serve.Application:
    try:
        _, specs = describe_all(args, survey_cluster())
        return bind(parse_config(args), specs)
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
    site = survey_site(config.memory_gb)
    limits = config.limits
    checks = quick_health_checks(_HEALTH_CHECK_S)
    entries = zip(config.models, specs, strict=True)
    revisions = [make_revision(entry, spec, site.room) for entry, spec in entries]
    check_cores(config.models, site.room.cpus)

    def on_frontend(cls: type, name: str, resource: str = frontend.resource, **options: Any) -> Any:
        actor = {"num_cpus": 0, "resources": {resource: 0.001}}
        return deployment(
            cls, name, limits, ray_actor_options=actor, max_ongoing_requests=_UNLIMITED, **options
        )

    def tokenizer_deployment(name: str, **scaling: float) -> Any:
        autoscaling = frontend_autoscaling(
            frontend.cores, frontend.nodes, target_requests=4, **scaling
        )
        return on_frontend(TokenizerReplica, name, autoscaling_config=autoscaling, **checks)

    has_torch = any(map(needs_torch, specs))
    by_key = {revision.key: revision.spec for revision in revisions}
    tokenizer = tokenizer_deployment("tokenizer").bind(by_key, has_torch)
    torch_tokenizer = tokenizer
    if not has_torch:  # it has no process until such a model is added
        on_demand = {"min_replicas": 0, "downscale_to_zero_delay_s": _NEVER_S}
        torch_tokenizer = tokenizer_deployment("torch-tokenizer", **on_demand).bind({}, True)
    # On the head, whose disk has the state_file and the config_file.
    manager = on_frontend(
        Manager,
        "manager",
        HEAD_RESOURCE,
        graceful_shutdown_timeout_s=_MANAGER_DRAIN_S,
        graceful_shutdown_wait_loop_s=0.1,
        health_check_period_s=2,
    ).bind(Build(uuid.uuid4().hex, config, site, revisions), tokenizer, torch_tokenizer)
    autoscaling = frontend_autoscaling(frontend.cores, frontend.nodes, target_requests=512)
    ingress = on_frontend(
        serve.ingress()(Ingress), INGRESS, autoscaling_config=autoscaling, **checks
    )
    application: serve.Application = ingress.bind(config, manager, tokenizer, torch_tokenizer)
    return application
