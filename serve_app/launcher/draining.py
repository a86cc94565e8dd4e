"""Refusing new requests while the open ones finish.

Serve's own shutdown kills its proxies first, and deleting the application fails the requests that
are still queued. So this leaves everything running, and works on the proxies through Ray's
internals.
"""

import time
from types import SimpleNamespace
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError
from ray.serve.context import _get_global_client

_ANSWER_WITHIN_S = 10.0
_QUIET_S = 5.0  # with no work in any replica for this long, what is still open is an idle socket


def refuse_new_requests() -> int:
    """Returns how many are open. It may be called again, to count them."""
    client: Any = _get_global_client()
    proxies = ray.get(client._controller.get_proxies.remote(), timeout=_ANSWER_WITHIN_S)
    counts = [proxy.__ray_call__.remote(_refuse) for proxy in proxies.values()]
    return sum(ray.get(counts, timeout=_ANSWER_WITHIN_S))


def wait_for_open_requests(limit_s: float) -> bool:
    """Returns whether they finished in time."""
    start = worked_at = time.monotonic()
    while refuse_new_requests():
        if _replicas_are_busy():
            worked_at = time.monotonic()
        if time.monotonic() - worked_at > _QUIET_S:
            break
        if time.monotonic() - start > limit_s:
            return False
        time.sleep(0.25)
    return True


def _refuse(actor: Any) -> int:
    """Runs in a proxy. Each new request gets what a draining node tells a health check: 503."""
    proxies = [proxy for proxy in (actor.http_proxy, actor.grpc_proxy) if proxy]
    health_check = SimpleNamespace(is_health_request=True, route_path="")
    for proxy in proxies:
        proxy.update_draining(True)
        answer = proxy._get_health_or_routes_reponse
        proxy._get_response_handler_info = lambda _, answer=answer: answer(health_check)
    return sum(proxy._ongoing_requests for proxy in proxies)


def _replicas_are_busy() -> bool:
    client: Any = _get_global_client()
    replicas = [
        replica
        for application in client.get_serve_details()["applications"].values()
        for name, deployment in application["deployments"].items()
        for replica in deployment["replicas"]
        if name != "ingress"  # which counts an idle WebSocket as a request
    ]
    if any(replica["state"] != "RUNNING" for replica in replicas):
        return True  # requests may be waiting for it
    try:
        actors = [ray.get_actor(replica["actor_name"]) for replica in replicas]
        return any(ray.get([a.get_num_ongoing_requests.remote() for a in actors], timeout=1))
    except (ValueError, GetTimeoutError, RayActorError):
        return True  # it is frozen or has just died, and its streams will move to another
