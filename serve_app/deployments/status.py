"""What Ray knows of a deployment, read without sending it a request.

A call through a handle would wake a sleeping model and wait behind a busy one. So this asks the
Serve controller and the replicas' actors directly.
"""

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from ray.exceptions import RayError

from serve_app.deployments import ray_internals
from serve_app.deployments.disk import full_disk

_REPLICA_TIMEOUT_S = 2.0
_CONTROLLER_TIMEOUT_S = 5.0
_JOBS_PATIENCE_S = 1.0  # they go on without the controller
_MAX_AGE_S = 1.0
# One that is to move off a draining node serves until its successor is up.
_SERVING_STATES = ("RUNNING", "PENDING_MIGRATION")


@dataclass(frozen=True)
class DeploymentSnapshot:
    """One deployment, as Serve's controller saw it at one moment."""

    state: Literal["ready", "loading", "asleep", "failed", "unknown"]
    wait_reason: str  # why a job would still be waiting
    error: str | None = None
    actor_names: Sequence[str] = ()  # of the replicas that serve
    replicas_wanted: int = 0
    has_process: bool = False  # of a replica that is starting


_NO_ANSWER = "Ray's controller does not answer"
_UNKNOWN = DeploymentSnapshot("unknown", wait_reason=_NO_ANSWER, error=_NO_ANSWER)


class DeploymentMonitor:
    """The source of one deployment's snapshots, and of its entry in /status."""

    def __init__(self, application: str, deployment: str) -> None:
        self._application = application
        self._deployment = deployment
        self._latest: asyncio.Task[DeploymentSnapshot] | None = None
        self._asked_at = 0.0

    async def fetch(self) -> DeploymentSnapshot:
        try:
            details = await ray_internals.serve_details_within(_CONTROLLER_TIMEOUT_S)
        except (RayError, TimeoutError):
            return _UNKNOWN
        application = details["applications"].get(self._application, {})
        if deployment := application.get("deployments", {}).get(self._deployment):
            return snapshot_of(deployment)
        removed = "it has been removed from the config"
        return DeploymentSnapshot("failed", wait_reason=removed, error=removed)

    async def recent(self) -> DeploymentSnapshot:
        """As `fetch`, but shared between all that ask within a moment."""
        is_old = time.monotonic() > self._asked_at + _MAX_AGE_S
        if self._latest is None or (self._latest.done() and is_old):
            self._latest = asyncio.create_task(self.fetch())
            self._asked_at = time.monotonic()
        with suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._latest), _JOBS_PATIENCE_S)
        return _UNKNOWN

    async def status(self) -> dict[str, Any]:
        snapshot = await self.fetch()
        answers = await asyncio.gather(*map(_stats_if_alive, snapshot.actor_names))
        replicas = [stats for stats in answers if stats]
        all_are_lost = snapshot.actor_names and not replicas  # Ray has yet to notice
        return {
            "state": "loading" if all_are_lost else snapshot.state,
            "error": snapshot.error,
            "wait_reason": snapshot.wait_reason,
            "replicas": replicas,
            "replicas_wanted": snapshot.replicas_wanted,
        }


def failure_line(message: str) -> str:
    """The cause in one of Ray's status messages, which is often a whole traceback."""
    ours = re.findall(r"SetupError: (.+)", message)
    lines = ours or [line for line in message.splitlines() if line.strip()]
    return lines[-1].strip() if lines else "Ray gave no reason"


def snapshot_of(deployment: dict[str, Any]) -> DeploymentSnapshot:
    replicas = deployment["replicas"]
    wanted = deployment["target_num_replicas"]
    serving = [replica["actor_name"] for replica in replicas if replica["state"] in _SERVING_STATES]
    # Ray also calls a deployment unhealthy while it replaces a replica that has died.
    failed = deployment["status"] == "DEPLOY_FAILED" or "failed to start" in deployment["message"]
    # For a full disk, Ray would blame memory, or give no reason.
    error = (full_disk() or failure_line(deployment["message"])) if failed else None
    if serving:
        return DeploymentSnapshot("ready", "all of them are still busy", error, serving, wanted)
    if error:
        return DeploymentSnapshot("failed", wait_reason=error, error=error, replicas_wanted=wanted)
    has_process = any(replica["state"] == "STARTING" and replica.get("pid") for replica in replicas)
    no_process = full_disk() or "no node has had room to start one"
    return DeploymentSnapshot(
        "loading" if wanted else "asleep",
        wait_reason="it is still loading" if has_process else no_process,
        replicas_wanted=wanted,
        has_process=has_process,
    )


async def _stats_if_alive(actor_name: str) -> dict[str, Any] | None:
    try:
        return await ray_internals.replica_stats(actor_name, _REPLICA_TIMEOUT_S)
    except (ValueError, RayError, TimeoutError):  # it has just died, or is frozen
        return None
