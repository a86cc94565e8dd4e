"""Puts our dispatcher in the place of Ray's choice of a replica.

Ray's public hook sees waiting requests only in their order of arrival, and polls for room. So this
overrides the method that holds them, where Ray's autoscaler counts them as queued.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from serve_app.deployments.metrics import watch_queue
from serve_app.routing.dispatcher import Dispatcher, Ticket

_FULL_PAUSE_S = 0.05  # other ingresses have filled it, or a job's end has not reached it yet
_LOST_PAUSE_S = 2.0  # Ray's health check needs about a second to notice


@dataclass(eq=False)
class Slip(Ticket):
    """Goes with a call to the router, which may run on another thread and fills it in."""

    actor: Any = None  # the name of the replica's
    result: Any = None  # Ray's stream from the replica
    hand_back: Callable[[bool], object] = lambda lost: None  # ends the job's wait, or its place


class Router(RequestRouter):
    def initialize_state(self, **settings: Any) -> None:
        self._dispatcher = Dispatcher(**settings)
        self._by_name: dict[str, RunningReplica] = {}
        self._watching = watch_queue(settings["model"], self._dispatcher)

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        slip, dispatcher = _slip(pending_request), self._dispatcher
        loop = asyncio.get_running_loop()
        slip.hand_back = lambda lost: loop.call_soon_threadsafe(self._release, slip, lost)
        try:
            while True:
                if slip.replica:  # it has turned the job away, or has gone
                    slip.again = True
                    dispatcher.pause(slip.replica, _FULL_PAUSE_S)
                    dispatcher.release(slip)
                if replica := self._by_name.get(await dispatcher.place(slip)):
                    slip.actor = replica.replica_id.to_full_id_str()
                    return replica
        except BaseException:
            dispatcher.release(slip)
            raise

    def _release(self, slip: Slip, lost: bool) -> None:
        if lost and slip.replica:
            self._dispatcher.pause(slip.replica, _LOST_PAUSE_S)
        self._dispatcher.release(slip)

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        _slip(pending_request).result = result

    def on_new_queue_len_info(self, replica_id: ReplicaID, num_ongoing_requests: int) -> None:
        self._dispatcher.note_load(replica_id.unique_id, num_ongoing_requests)

    def on_replica_actor_unavailable(self, replica_id: ReplicaID) -> None:
        self._dispatcher.pause(replica_id.unique_id, _LOST_PAUSE_S)

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._follow_replicas()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._follow_replicas()

    def _follow_replicas(self) -> None:
        self._by_name = {key.unique_id: replica for key, replica in self.curr_replicas.items()}
        self._dispatcher.set_replicas(self._by_name)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        return [candidate_replicas]  # Ray requires the method, and no call of ours reaches it


def _slip(request: Any) -> Slip:
    """It comes as an argument, but must not be sent on."""
    if "slip" in request.kwargs:
        request.slip = request.kwargs.pop("slip")
    slip: Slip = request.slip
    return slip
