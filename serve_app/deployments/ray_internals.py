"""What the deployments use that Ray does not make public. Check each when Ray's version moves."""

import asyncio
import copy
import logging
import pickle
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from ray._common.usage.usage_lib import is_ray_init_cluster
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put
from ray.serve import Application
from ray.serve._private.build_app import build_app
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.errors import first_line

HEAD_RESOURCE = "node:__internal_head__"  # only the head node has it
NAMESPACE = "serve"  # of Serve's actors

# Calls that block until Serve's controller, or Ray's head, answers. On threads of their own, since
# a frozen one would otherwise fill the pool that requests are parsed on.
_controller_threads = ThreadPoolExecutor(2)
_lookup_threads = ThreadPoolExecutor(2)


# The cluster and Serve's controller


def is_local_ray() -> bool:
    """Whether `ray.init` started this Ray, as `serve run` does. No node joins such a one."""
    return ray.is_initialized() and is_ray_init_cluster(ray.get_runtime_context().worker.gcs_client)


def logs_folder() -> Path | None:
    """Ray's own, on this node."""
    node: Any = ray._private.worker._global_node
    return Path(node.get_logs_dir_path()) if node else None


def serve_details() -> Any:
    """What Serve's REST API would answer, without the dashboard that serves that API. It blocks."""
    client: Any = _get_global_client()
    return client.get_serve_details()


async def serve_details_within(timeout_s: float) -> Any:
    details = asyncio.wrap_future(_controller_threads.submit(serve_details))
    return await asyncio.wait_for(details, timeout_s)


def prepared_cluster_file(content: dict[str, Any]) -> dict[str, Any]:
    """With the defaults that `ray up` adds. Raises ValueError for one that it would refuse."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    logging.getLogger(prepare_config.__module__).setLevel(logging.WARNING)  # it logs its defaults
    try:
        prepared = prepare_config(copy.deepcopy(content))
        validate_config(prepared)
    except Exception as error:  # Ray reads much of the file before it checks it
        path = ".".join(map(str, getattr(error, "absolute_path", ())))  # of a schema's error
        raise ValueError(f"{path}: {first_line(error)}".removeprefix(": ")) from None
    return prepared


def deploy_unrouted(applications: Mapping[str, Application], logging_config: Any) -> None:
    """`serve.run_many`, which would warn at each call that it ignores its default HTTP options."""
    environment = ray.get_runtime_context().runtime_env
    built = [
        build_app(target, name=name, logging_config=logging_config, default_runtime_env=environment)
        for name, target in applications.items()
    ]
    client: Any = _get_global_client()
    client.deploy_applications(built, wait_for_applications_running=False)


def start_deleting(applications: list[str]) -> None:
    """`serve.delete` would wait for their replicas to drain."""
    client: Any = _get_global_client()
    client.delete_apps(applications, blocking=False)


def store(key: str, value: bytes) -> None:
    """In Ray's own store, which lasts as long as the cluster."""
    _internal_kv_put(key, value, overwrite=True, namespace=NAMESPACE)


def stored(key: str) -> bytes | None:
    value: bytes | None = _internal_kv_get(key, namespace=NAMESPACE)
    return value


# Replicas, as actors. A call through a handle would wake a sleeping model, and wait behind a
# busy one. Each of these raises ValueError if the actor is dead.


async def replica_stats(actor_name: str, timeout_s: float) -> dict[str, Any]:
    """What the replica's `record_routing_stats` returns now."""
    async with asyncio.timeout(timeout_s):
        actor = await _find_actor(actor_name)
        stats: dict[str, Any] = await actor.record_routing_stats.remote()
    return stats


def count_ongoing_requests(actor_names: Sequence[str], timeout_s: float) -> int:
    actors = [ray.get_actor(name, NAMESPACE) for name in actor_names]
    counts = [actor.get_num_ongoing_requests.remote() for actor in actors]
    return sum(ray.get(counts, timeout=timeout_s))


async def kill_replica(actor_name: str, timeout_s: float) -> None:
    async with asyncio.timeout(timeout_s):
        actor = await _find_actor(actor_name)
        await asyncio.wrap_future(_lookup_threads.submit(ray.kill, actor))


class RemoteFunction:
    """Runs a function in the process of a replica or a proxy. Serve counts no request for it."""

    def __init__(self, actor_name: str, function: Callable[[Any], object]) -> None:
        self._actor_name = actor_name
        self._function = function
        self._actor: Any = None

    async def __call__(self, argument: Any) -> None:
        # Kept only after a success: a proxy's successor has the same name.
        actor = self._actor or await _find_actor(self._actor_name)
        self._actor = None
        await actor.__ray_call__.remote(_call_in_actor, self._function, argument)
        self._actor = actor


def _call_in_actor(actor: Any, function: Callable[[Any], object], argument: Any) -> None:
    function(argument)


async def _find_actor(name: str) -> Any:
    return await asyncio.wrap_future(_lookup_threads.submit(ray.get_actor, name, NAMESPACE))


# Handles and routing


def new_handle(deployment: str, application: str) -> DeploymentHandle[Any]:
    """Serve would hand out a cached one, which may have seen the deployment deleted."""
    return DeploymentHandle(deployment, application)


def with_large_messages(handle: DeploymentHandle[Any]) -> Any:
    """A handle that makes actor calls: by default, Serve's gRPC path refuses more than 4 MiB."""
    return handle.options(_by_reference=True)


class QueueingRouter(RequestRouter):
    """A request router whose subclass holds the waiting requests, and decides their order.

    Ray's public hook sees waiting requests only in their order of arrival, and polls for room. So
    this overrides the method that holds them, where Ray's autoscaler counts them as queued.
    """

    @abstractmethod
    async def wait_for_replica(self, request: PendingRequest) -> RunningReplica:
        """Called again for the same request if the replica turns it away."""

    @abstractmethod
    def on_accepted(self, request: PendingRequest, cancel: Callable[[], object]) -> None:
        """A replica has taken the request. `cancel` ends it there."""

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        return await self.wait_for_replica(pending_request)

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        self.on_accepted(pending_request, result.cancel)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        return [candidate_replicas]  # Ray requires the method, and no call of ours reaches it


def router_argument(request: PendingRequest, name: str) -> Any:
    """A keyword argument that is meant for the router, and so is not sent on to the replica."""
    if name in request.kwargs:
        setattr(request, name, request.kwargs.pop(name))
    return getattr(request, name)


def actor_name_of(replica: RunningReplica) -> str:
    return replica.replica_id.to_full_id_str()


# The proxies


def transport_of(send: Send) -> asyncio.Transport | None:
    """ASGI has no way to see or to cut a connection, but in Ray's proxy `send` belongs to one."""
    connection = getattr(send, "__self__", None)
    return getattr(connection, "transport", None)


def route_within(app: ASGIApp, deployment: str, scope: Scope) -> str | None:
    """A request's path below its route prefix, if the proxy will send it to such a deployment.

    `app` is what the innermost of our middlewares wraps.
    """
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    wrapper: Any = app
    match = wrapper._app.proxy_router.match_route(path)
    if not match or path.startswith("/-/"):  # the proxy's own routes
        return None
    prefix, handle, _ = match
    return path.removeprefix(prefix.rstrip("/")) if handle.deployment_name == deployment else None


def look_up_proxies_late() -> None:
    """A replica would ask Ray's head for the proxy with every request, though few need it."""
    from ray.serve._private.common import StreamingHTTPRequest

    request_class: Any = StreamingHTTPRequest
    look_up = request_class.receive_asgi_messages.fget
    request_class.receive_asgi_messages = property(
        lambda request: lambda metadata: look_up(request)(metadata)
    )


def stop_fetching(receive: Receive) -> None:
    """Spare a request the two calls with which a replica asks the proxy for its body and its end.

    Call it before the request's first wait.
    """

    async def disconnect(_: object) -> bytes:
        return pickle.dumps([{"type": "http.disconnect"}])

    fetcher: Any = receive
    fetcher._receive_asgi_messages = disconnect
