"""Refusing new requests while the open ones finish.

Serve's own shutdown kills its proxies first, and deleting the application fails the requests that
are still queued. So this leaves everything running, and works on the proxies.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

from ray.exceptions import GetTimeoutError, RayActorError
from ray.serve.exceptions import RayServeException

from serve_app.deployments import ray_internals
from serve_app.launcher.ray_internals import drain_proxies

_PROXY_TIMEOUT_S = 10.0
_REPLICA_TIMEOUT_S = 1.0
_SAVE_TIMEOUT_S = 5.0
_POLL_S = 0.25
_QUIET_S = 5.0  # with no work in any replica for this long, what is still open is an idle socket


def refuse_new_requests() -> int:
    """Returns how many are open. It may be called again, to count them."""
    return drain_proxies(_PROXY_TIMEOUT_S)


def wait_for_open_requests(limit_s: float) -> bool:
    """Returns whether they finished in time."""
    start = time.monotonic()
    last_busy_at = start
    while refuse_new_requests():
        if _replicas_are_busy():
            last_busy_at = time.monotonic()
        if time.monotonic() - last_busy_at > _QUIET_S:
            break
        if time.monotonic() - start > limit_s:
            return False
        time.sleep(_POLL_S)
    return True


async def save_usage(applications: list[str]) -> None:
    """An ingress reports its counts once a second, so the last requests' are not yet stored."""
    for application in applications:
        ingress: Any = ray_internals.new_handle("ingress", application)
        with suppress(RayServeException, TimeoutError):
            async with asyncio.timeout(_SAVE_TIMEOUT_S):
                await ingress.broadcast("flush_usage").results_async()
        await ingress.shutdown_async()


def _replicas_are_busy() -> bool:
    replicas = [
        replica
        for application in ray_internals.serve_details()["applications"].values()
        for name, deployment in application["deployments"].items()
        for replica in deployment["replicas"]
        if name not in ("ingress", "manager")  # an idle WebSocket, and a long poll, would count
    ]
    if any(replica["state"] != "RUNNING" for replica in replicas):
        return True  # requests may be waiting for it
    actor_names = [replica["actor_name"] for replica in replicas]
    try:
        return ray_internals.count_ongoing_requests(actor_names, _REPLICA_TIMEOUT_S) > 0
    except (ValueError, GetTimeoutError, RayActorError):
        return True  # it is frozen or has just died, and its streams will move to another
