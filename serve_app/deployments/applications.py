"""Each revision of a model is a Serve application of its own.

Serve gives all deployments of an application one version, so within one, a change to a model
would replace every replica. These have no route: only the ingress's handles reach them.
"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from serve_app.config import Limits
from serve_app.deployments import ray_internals
from serve_app.deployments.replica import ModelReplica
from serve_app.deployments.router import Router
from serve_app.deployments.status import snapshot_of
from serve_app.deployments.tokenizer import TokenizerHandles
from serve_app.planning.autoscaling import CONFIG_LOCK, autoscaling_config
from serve_app.registry.residency import Replicas
from serve_app.registry.revision import Revision, plain_name

_DRAIN_POLL_S = 0.1  # Serve's 2 s would be added to every eviction
_MOST_JOBS_A_SLOT = 8  # more than `shares.has_room` allows, which is the limit that counts


@dataclass(frozen=True)
class Applications:
    """Those of one front application. Its methods block."""

    front: str
    setting: str  # a digest of what, beside the revision, a replica is started with

    @classmethod
    def of_this_replica(cls, tokenizers: TokenizerHandles) -> Self:
        environment = json.dumps(ray.get_runtime_context().runtime_env, sort_keys=True)
        setting = zlib.crc32(f"{environment}{tokenizers.with_torch.deployment_name}".encode())
        return cls(serve.get_replica_context().app_name, f"{setting:08x}")

    def name(self, key: str) -> str:
        return f"{key}.{self.setting}@{self.front}"

    def handle(self, revision: Revision) -> DeploymentHandle[Any]:
        return ray_internals.new_handle(_deployment_name(revision), self.name(revision.key))

    def observe(self, keys: Sequence[str]) -> dict[str, Replicas]:
        """Of those that are deployed. It deletes any other that is ours: a past config's."""
        details = ray_internals.serve_details()["applications"]
        self._delete_all_but(set(map(self.name, keys)), details)
        return {
            key: _replicas(details[self.name(key)]) for key in keys if self.name(key) in details
        }

    def deploy(self, revisions: Sequence[Revision], tokenizers: TokenizerHandles) -> None:
        """Returns once handles can be made, which is before any replica has loaded."""
        if not revisions:
            return
        front = ray_internals.serve_details()["applications"][self.front]
        logging_config = (front.get("deployed_app_config") or {}).get("logging_config")
        with CONFIG_LOCK:
            bound = {self.name(revision.key): _bind(revision, tokenizers) for revision in revisions}
        ray_internals.deploy_unrouted(bound, logging_config)

    def delete(self, keys: Sequence[str]) -> None:
        ray_internals.start_deleting([self.name(key) for key in keys])

    def follow_a_deleted_front(self) -> None:
        details = ray_internals.serve_details()["applications"]
        if details[self.front]["status"] == "DELETING":
            self._delete_all_but(set(), details)

    def _delete_all_but(self, kept: set[str], details: dict[str, Any]) -> None:
        ours = [
            name
            for name, application in details.items()
            if name.partition("@")[2] == self.front and application["status"] != "DELETING"
        ]
        ray_internals.start_deleting([name for name in ours if name not in kept])


def deployment(cls: type, name: str, limits: Limits, **options: Any) -> Any:
    options.setdefault("graceful_shutdown_timeout_s", limits.drain_s)
    return serve.deployment(cls, name=name, max_constructor_retry_count=2, **options)


def quick_health_checks(timeout_s: float) -> dict[str, Any]:
    """Ray replaces a dead replica once a check has failed, and a frozen one after three have."""
    return {"health_check_period_s": 1, "health_check_timeout_s": timeout_s}


def _bind(revision: Revision, tokenizers: TokenizerHandles) -> serve.Application:
    spec = revision.spec
    config = spec.config
    scaling = autoscaling_config(config)
    # It is deployed because it is wanted, so it need not wait for the autoscaler to see a job.
    scaling.initial_replicas = max(1, scaling.initial_replicas or scaling.min_replicas)
    queue = {"model": config.name, "max_batch": config.max_batch, "max_queue": config.max_queue}
    application: serve.Application = deployment(
        ModelReplica,
        _deployment_name(revision),
        spec.limits,
        ray_actor_options={"num_cpus": config.cpus or 0, "num_gpus": config.gpu_share},
        max_ongoing_requests=_MOST_JOBS_A_SLOT * config.max_batch,
        autoscaling_config=scaling,
        request_router_config={"request_router_class": Router, "request_router_kwargs": queue},
        graceful_shutdown_wait_loop_s=_DRAIN_POLL_S,
        **quick_health_checks(spec.limits.stall_s),
    ).bind(revision.key, replace(spec, adapters=revision.adapters), tokenizers.of(spec))
    return application


def _deployment_name(revision: Revision) -> str:
    """Ray's own metrics have it as a label."""
    plain = plain_name(revision.name)
    if plain == revision.name:
        return f"model-{plain}"
    return f"model-{plain}-{zlib.crc32(revision.name.encode()):08x}"


def _replicas(application: dict[str, Any]) -> Replicas:
    for details in application["deployments"].values():
        snapshot = snapshot_of(details)
        is_unplaced = snapshot.state == "loading" and not snapshot.has_process
        return Replicas(snapshot.replicas_wanted, snapshot.state == "failed", is_unplaced)
    return Replicas()  # the moment before Serve has forgotten it
