"""A model's state and replicas, read without sending it a request.

A call through a handle would wake a sleeping model and wait behind a busy one. So this asks the
Serve controller and the replicas' actors directly, and is the one place that uses Ray's internals.
"""

import asyncio
import re
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.context import _get_global_client

_NAMESPACE = "serve"
_ANSWER_WITHIN_S = 2.0


async def deployment_status(application: str, deployment: str) -> dict[str, Any]:
    details = await asyncio.to_thread(_serve_details)
    found = details["applications"][application]["deployments"][deployment]
    running = [replica for replica in found["replicas"] if replica["state"] == "RUNNING"]
    reports = await asyncio.gather(*(_report(replica["actor_name"]) for replica in running))
    replicas = [report for report in reports if report]
    failed = found["status"] in ("DEPLOY_FAILED", "UNHEALTHY")
    if replicas:
        state = "ready"
    elif failed:
        state = "failed"
    else:
        state = "loading" if found["target_num_replicas"] else "asleep"
    error = failure_line(found["message"]) if failed else None
    return {"state": state, "error": error, "replicas": replicas}


def failure_line(message: str) -> str:
    """The cause in one of Ray's status messages, which is often a whole traceback."""
    ours = re.findall(r"SetupError: (.+)", message)
    lines = ours or [line for line in message.splitlines() if line.strip()]
    return lines[-1].strip() if lines else "Ray gave no reason"


def _serve_details() -> Any:
    client: Any = _get_global_client()
    return client.get_serve_details()


async def _report(actor_name: str) -> dict[str, Any] | None:
    try:
        actor = await asyncio.to_thread(ray.get_actor, actor_name, _NAMESPACE)
        report: dict[str, Any] = await asyncio.wait_for(
            actor.record_routing_stats.remote(), _ANSWER_WITHIN_S
        )
    except (ValueError, RayError, TimeoutError):  # it has just died, or is frozen
        return None
    return report
