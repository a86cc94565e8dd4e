"""What Ray knows of a deployment, read without sending it a request.

A call through a handle would wake a sleeping model and wait behind a busy one. So this asks the
Serve controller and the replicas' actors directly, through Ray's internals.
"""

import asyncio
import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray._common.usage.usage_lib import is_ray_init_cluster
from ray.exceptions import RayError
from ray.serve.context import _get_global_client

_NAMESPACE = "serve"
_ANSWER_WITHIN_S = 2.0
_FRESH_S = 1.0


@dataclass(frozen=True)
class Deployment:
    state: str  # ready, loading, asleep or failed
    error: str | None
    obstacle: str  # why a job would still be waiting
    actors: list[str]  # of the replicas that run
    wanted: int


class DeploymentWatch:
    def __init__(self, application: str, deployment: str) -> None:
        self._application, self._deployment = application, deployment
        self._latest: asyncio.Task[Deployment] | None = None
        self._asked_at = 0.0

    async def now(self) -> Deployment:
        details = await asyncio.to_thread(serve_details)
        application = details["applications"].get(self._application, {})
        if found := application.get("deployments", {}).get(self._deployment):
            return _read(found)
        gone = "it has been removed from the config"
        return Deployment("failed", gone, gone, [], 0)

    async def recent(self) -> Deployment:
        """As `now`, but shared between all that ask within a moment."""
        if not self._latest or (
            self._latest.done() and time.monotonic() > self._asked_at + _FRESH_S
        ):
            self._latest, self._asked_at = asyncio.create_task(self.now()), time.monotonic()
        with suppress(RayError, TimeoutError):  # jobs go on without the controller
            return await asyncio.wait_for(asyncio.shield(self._latest), _FRESH_S)
        return Deployment("loading", None, "Ray's controller does not answer", [], 0)

    async def status(self) -> dict[str, Any]:
        deployment = await self.now()
        reports = await asyncio.gather(*map(_report, deployment.actors))
        replicas = [report for report in reports if report]
        state = "loading" if deployment.actors and not replicas else deployment.state
        return {
            "state": state,
            "error": deployment.error,
            "replicas": replicas,
            "replicas_wanted": deployment.wanted,
        }


def _read(found: dict[str, Any]) -> Deployment:
    replicas, wanted = found["replicas"], found["target_num_replicas"]
    # One that is to move off a draining node serves until its successor is up.
    serving = ("RUNNING", "PENDING_MIGRATION")
    actors = [replica["actor_name"] for replica in replicas if replica["state"] in serving]
    # Ray also calls a deployment unhealthy while it replaces a replica that has died.
    failed = found["status"] == "DEPLOY_FAILED" or "failed to start" in found["message"]
    error = failure_line(found["message"]) if failed else None
    if actors:
        return Deployment("ready", error, "all of them are still busy", actors, wanted)
    if error:
        return Deployment("failed", error, error, [], wanted)
    placed = any(replica["state"] == "STARTING" and replica.get("pid") for replica in replicas)
    obstacle = "it is still loading" if placed else "no node has had room to start one"
    return Deployment("loading" if wanted else "asleep", None, obstacle, [], wanted)


def failure_line(message: str) -> str:
    """The cause in one of Ray's status messages, which is often a whole traceback."""
    ours = re.findall(r"SetupError: (.+)", message)
    lines = ours or [line for line in message.splitlines() if line.strip()]
    return lines[-1].strip() if lines else "Ray gave no reason"


async def kill_replica(actor_name: str) -> None:
    """Ray would wait for a frozen replica to drain, with its GPU still reserved."""
    with suppress(ValueError):  # it is dead already
        actor = await asyncio.to_thread(ray.get_actor, actor_name, _NAMESPACE)
        logging.getLogger("ray.serve").warning("Killing %s, which has stalled", actor_name)
        await asyncio.to_thread(ray.kill, actor)


def serve_details() -> Any:
    client: Any = _get_global_client()
    return client.get_serve_details()


def is_local_ray() -> bool:
    """Whether `ray.init` started this Ray, as `serve run` does. No node joins such a one."""
    return ray.is_initialized() and is_ray_init_cluster(ray.get_runtime_context().worker.gcs_client)


async def _report(actor_name: str) -> dict[str, Any] | None:
    try:
        actor = await asyncio.to_thread(ray.get_actor, actor_name, _NAMESPACE)
        report: dict[str, Any] = await asyncio.wait_for(
            actor.record_routing_stats.remote(), _ANSWER_WITHIN_S
        )
    except (ValueError, RayError, TimeoutError):  # it has just died, or is frozen
        return None
    return report
