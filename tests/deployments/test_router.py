"""The router on Ray's real base class, called as Ray's handle calls it."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentHandleSource, DeploymentID
from ray.serve.request_router import PendingRequest, ReplicaID

from serve_app.deployments import router as router_module
from serve_app.deployments.router import RoutedJob, Router
from serve_app.errors import OverloadedError
from serve_app.types import Job, SamplingParams
from tests.support.loops import on_a_loop, settle

DEPLOYMENT = DeploymentID("model", "app")
A, B = (SimpleNamespace(replica_id=ReplicaID(name, DEPLOYMENT)) for name in "ab")


def router_for(*replicas, max_batch=1, max_queue=10):
    router = Router(DEPLOYMENT, DeploymentHandleSource.REPLICA)
    router.initialize_state(model="m", max_batch=max_batch, max_queue=max_queue)
    router.update_replicas(list(replicas))
    return router


class HandleCall:
    """One call of a handle, as the pool makes it."""

    def __init__(self, router):
        self._router = router
        self.routed = RoutedJob(Job([1], SamplingParams()))
        self.request = PendingRequest([self.routed.job], {"routed": self.routed}, metadata=None)

    async def route(self, is_retry=False):
        choice = self._router._choose_replica_for_request(self.request, is_retry=is_retry)
        self.choice = asyncio.create_task(choice)
        await settle()
        return self

    @property
    def replica(self):
        return self.choice.result() if self.choice.done() else None


@pytest.fixture(autouse=True)
def long_pauses(monkeypatch):
    monkeypatch.setattr(router_module, "_FULL_PAUSE_S", 3600)
    monkeypatch.setattr(router_module, "_LOST_PAUSE_S", 3600)


@on_a_loop
async def test_a_job_learns_its_replica_and_the_replica_gets_only_the_job():
    router = router_for(A)
    call = await HandleCall(router).route()
    assert (call.replica, call.routed.replica) == (A, "a")
    assert call.routed.actor_name == "SERVE_REPLICA::app#model#a"
    assert call.request.kwargs == {}
    stream = asyncio.Future()
    router.on_request_routed(call.request, A.replica_id, stream)
    call.routed.cancel_on_replica()
    assert stream.cancelled()


@on_a_loop
async def test_jobs_wait_for_a_slot_that_is_released_on_another_thread_or_a_new_replica():
    router = router_for(A)
    first, second, third = [await HandleCall(router).route() for _ in range(3)]
    assert (second.replica, third.replica) == (None, None)
    await asyncio.to_thread(first.routed.release, False)
    await settle()
    assert (second.replica, third.replica) == (A, None)
    router.update_replicas([A, B])
    await settle()
    assert third.replica is B


@on_a_loop
async def test_a_job_that_is_turned_away_goes_elsewhere_and_first():
    router = router_for(A, max_queue=1)
    refused, newer = [await HandleCall(router).route() for _ in range(2)]
    await refused.route(is_retry=True)
    assert (refused.replica, newer.replica) == (None, None)
    router.update_replicas([A, B])
    await settle()
    assert (refused.replica, newer.replica) == (B, None)


@on_a_loop
async def test_a_replica_that_was_full_is_tried_again(monkeypatch):
    monkeypatch.setattr(router_module, "_FULL_PAUSE_S", 0)
    call = await HandleCall(router_for(A)).route()
    await call.route(is_retry=True)
    assert await asyncio.wait_for(call.choice, 60) is A


@pytest.mark.parametrize("news", ["lost", "unavailable", "died", "removed"])
@on_a_loop
async def test_an_idle_replica_that_is_gone_attracts_no_job(news):
    router = router_for(A, B, max_batch=8)
    first = await HandleCall(router).route()
    assert first.replica is A
    first.routed.release(news == "lost")
    if news == "unavailable":
        router.on_replica_actor_unavailable(A.replica_id)
    elif news == "died":
        router.on_replica_actor_died(A.replica_id)
    elif news == "removed":
        router.update_replicas([B])
    await settle()
    assert [(await HandleCall(router).route()).replica for _ in range(3)] == [B] * 3


@on_a_loop
async def test_a_job_whose_replica_goes_as_it_is_chosen_gets_another():
    router = router_for()
    call = await HandleCall(router).route()
    router.update_replicas([A])
    router.update_replicas([B])
    await settle()
    assert call.replica is B


@on_a_loop
async def test_the_jobs_of_other_ingresses_count_as_load():
    router = router_for(A, B, max_batch=8)
    router.on_new_queue_len_info(A.replica_id, 2)
    assert [(await HandleCall(router).route()).replica for _ in range(3)] == [B, B, A]


@on_a_loop
async def test_a_full_queue_refuses_until_a_waiting_job_is_cancelled():
    router = router_for(A, max_queue=1)
    running, waiting, extra = [await HandleCall(router).route() for _ in range(3)]
    assert isinstance(extra.choice.exception(), OverloadedError)
    waiting.choice.cancel()
    await settle()
    successor = await HandleCall(router).route()
    running.routed.release(False)
    await settle()
    assert successor.replica is A
