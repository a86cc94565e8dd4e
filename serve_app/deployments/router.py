"""Puts our dispatcher in the place of Ray's choice of a replica."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from serve_app.deployments.ray_internals import QueueingRouter, actor_name_of, router_argument
from serve_app.routing.dispatcher import Dispatcher, QueuedJob

_FULL_PAUSE_S = 0.05  # other ingresses have filled it, or a job's end has not reached it yet
_LOST_PAUSE_S = 2.0  # Ray's health check needs about a second to notice


@dataclass(eq=False)
class RoutedJob(QueuedJob):
    """A queued job, with what the pool needs to end it.

    The pool passes it with a call, as `routed=`. The router fills it in, maybe on another thread.
    """

    actor_name: str = ""  # of its replica
    cancel_on_replica: Callable[[], object] | None = None  # once that has accepted it
    release: Callable[[bool], object] = lambda replica_lost: None  # ends its wait, or its slot
    on_routing: Callable[[Dispatcher], object] = lambda dispatcher: None


class Router(QueueingRouter):
    """The request router of one model at one ingress. It passes Ray's events to a dispatcher."""

    def initialize_state(self, **settings: Any) -> None:
        self._dispatcher = Dispatcher(**settings)
        self._replicas_by_name: dict[str, RunningReplica] = {}

    async def wait_for_replica(self, request: PendingRequest) -> RunningReplica:
        routed = _routed_job(request)
        routed.on_routing(self._dispatcher)
        loop = asyncio.get_running_loop()
        routed.release = lambda lost: loop.call_soon_threadsafe(self._release, routed, lost)
        try:
            while True:
                if routed.replica:  # it has turned the job away, or has gone
                    routed.requeued = True
                    self._dispatcher.pause(routed.replica, _FULL_PAUSE_S)
                    self._dispatcher.release(routed)
                name = await self._dispatcher.acquire(routed)
                if replica := self._replicas_by_name.get(name):
                    routed.actor_name = actor_name_of(replica)
                    return replica
        except BaseException:
            self._dispatcher.release(routed)
            raise

    def on_accepted(self, request: PendingRequest, cancel: Callable[[], object]) -> None:
        _routed_job(request).cancel_on_replica = cancel

    def on_new_queue_len_info(self, replica_id: ReplicaID, num_ongoing_requests: int) -> None:
        self._dispatcher.set_load(replica_id.unique_id, num_ongoing_requests)

    def on_replica_actor_unavailable(self, replica_id: ReplicaID) -> None:
        self._dispatcher.pause(replica_id.unique_id, _LOST_PAUSE_S)

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._sync_replicas()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._sync_replicas()

    def _release(self, routed: RoutedJob, replica_lost: bool) -> None:
        if replica_lost and routed.replica:
            self._dispatcher.pause(routed.replica, _LOST_PAUSE_S)
        self._dispatcher.release(routed)

    def _sync_replicas(self) -> None:
        self._replicas_by_name = {
            replica_id.unique_id: replica for replica_id, replica in self.curr_replicas.items()
        }
        self._dispatcher.set_replicas(self._replicas_by_name)


def _routed_job(request: PendingRequest) -> RoutedJob:
    routed: RoutedJob = router_argument(request, "routed")
    return routed
