import asyncio
import itertools
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from serve_app.config import Limits
from serve_app.deployments import job_call, status
from serve_app.deployments import pool as pool_module
from serve_app.deployments.pool import ReplicaPool
from serve_app.errors import OverloadedError, ReplicaLostError, RequestError, UnavailableError
from serve_app.types import Job, Progress, SamplingParams
from tests.support.loops import on_a_loop, settle

TICK_S = 2**-6  # its sums are exact
JOB = Job([1, 2], SamplingParams())
FULL = object()
END = StopAsyncIteration()


class FakeResponse:
    """The stream of one call. The test plays the router and the replica."""

    def __init__(self, routed, options):
        self.routed = routed
        self.options = options
        self.releases = []  # for each, whether the replica was lost
        self.cancelled_on_replica = False
        self._cancelled = False
        self._items = asyncio.Queue()
        self._numbers = itertools.count()
        routed.release = self.releases.append

    def accept(self):
        self.routed.replica = "a"
        self.routed.actor_name = "r0"
        self.routed.cancel_on_replica = lambda: setattr(self, "cancelled_on_replica", True)

    def send(self, *items):
        for item in items:
            self._items.put_nowait(item)

    def cancel(self):
        self._cancelled = True

    def cancelled(self):
        return self._cancelled

    def __aiter__(self):
        return self

    async def __anext__(self):
        item = await self._items.get()
        if isinstance(item, Exception):
            raise item
        return [] if item is FULL else [(next(self._numbers), item)]


class FakeHandle:
    app_name = "app"
    deployment_name = "model"

    def __init__(self, responses, **options):
        self._responses = responses
        self._options = options

    def options(self, **options):
        return FakeHandle(self._responses, **self._options | options)

    def remote(self, job, address, routed):
        self._responses.append(FakeResponse(routed, self._options))
        return self._responses[-1]


class Harness:
    """A pool on a fake handle. No limit is reached unless the test lowers it."""

    def __init__(self, **limits):
        spec = SimpleNamespace(
            card=SimpleNamespace(name="m"),
            config=SimpleNamespace(max_batch=4),
            limits=Limits(stall_s=600).model_copy(update=limits),
        )
        self.responses = []
        self.pool = ReplicaPool(spec, FakeHandle(self.responses))

    async def start(self, job=JOB, requeued=False):
        """Send a job. `first` is then the task that waits for its first report."""
        self.reports = self.pool.generate(job, requeued)
        self.first = asyncio.ensure_future(anext(self.reports))
        await asyncio.sleep(0)
        return self.responses[-1]

    async def queued(self):
        return (await self.pool.status())["queued"]


@pytest.fixture(autouse=True)
def quick_ticks(serve, monkeypatch):
    monkeypatch.setattr(pool_module, "TICK_S", TICK_S)
    monkeypatch.setattr(job_call, "TICK_S", TICK_S)
    monkeypatch.setattr(status, "_CONTROLLER_TIMEOUT_S", 60)
    monkeypatch.setattr(status, "_JOBS_PATIENCE_S", 60)


@on_a_loop
async def test_a_job_is_queued_until_it_is_accepted_and_its_answer_is_remembered():
    harness = Harness()
    response = await harness.start()
    assert await harness.queued() == 1
    response.accept()
    sent = [Progress(), Progress([5]), Progress([6, 7], finish_reason="length")]
    response.send(*sent, END)
    assert await harness.first == sent[0]
    assert await harness.queued() == 0
    assert response.releases == []
    assert [progress async for progress in harness.reports] == sent[1:]
    assert (response.routed.answer, response.releases) == ([5, 6, 7], [False])


@on_a_loop
async def test_a_caller_that_is_behind_gets_its_tokens_in_fewer_reports():
    harness = Harness()
    response = await harness.start()
    last = Progress([8], finish_reason="stop")
    response.send(Progress([5]), Progress([6]), Progress([7]), last)
    assert [await harness.first, await anext(harness.reports)] == [Progress([5, 6, 7]), last]


@on_a_loop
async def test_a_job_that_is_turned_away_waits_again():
    harness = Harness()
    first = await harness.start()
    first.accept()
    first.send(FULL, END)
    await settle()
    second = harness.responses[1]
    assert (second.routed, await harness.queued()) == (first.routed, 1)
    second.send(Progress([5]))
    assert (await harness.first).tokens == [5]


@on_a_loop
async def test_the_first_tokens_name_their_replica_and_the_wait_for_one_to_start(serve):
    harness = Harness()
    response = await harness.start()
    await asyncio.sleep(2 * TICK_S)
    await settle()
    response.accept()
    response.send(Progress([5]))
    progress = await harness.first
    assert (progress.replica, progress.cold_start_s >= TICK_S) == ("a", True)


@on_a_loop
async def test_a_call_that_ends_in_mid_answer_is_a_lost_replica():
    harness = Harness()
    (await harness.start()).send(END)
    with pytest.raises(ReplicaLostError):
        await harness.first


@on_a_loop
async def test_a_caller_that_leaves_the_queue_is_forgotten():
    harness = Harness()
    response = await harness.start()
    harness.first.cancel()
    await asyncio.wait([harness.first])
    assert (response.cancelled(), response.releases, await harness.queued()) == (True, [False], 0)


@on_a_loop
async def test_a_caller_that_leaves_its_stream_ends_the_job_on_the_replica():
    harness = Harness()
    response = await harness.start()
    response.accept()
    response.send(Progress([5]))
    await harness.first
    await harness.reports.aclose()
    assert response.cancelled() and response.cancelled_on_replica
    assert response.releases == [False]


@on_a_loop
async def test_a_caller_that_stops_reading_loses_its_slot():
    harness = Harness(slow_reader_s=0)
    response = await harness.start()
    response.accept()
    response.send(Progress([5]))
    await harness.first
    response.send(Progress([6]))
    await settle()
    await asyncio.sleep(2 * TICK_S)
    assert (response.cancelled_on_replica, response.releases) == (True, [False])
    with pytest.raises(RequestError, match="stopped reading"):
        await anext(harness.reports)


@on_a_loop
async def test_a_dead_replica_is_reported_to_the_router_and_the_caller(serve):
    harness = Harness()
    response = await harness.start()
    response.accept()
    response.send(RayActorError())
    with pytest.raises(ReplicaLostError, match="A replica of 'm' was lost"):
        await harness.first
    assert (response.releases[0], serve.killed) == (True, [])


@pytest.mark.parametrize("dead_already", [False, True])
@on_a_loop
async def test_a_silent_replica_is_killed(serve, dead_already):
    serve.killed = ["r0"] * dead_already
    harness = Harness(stall_s=3 * TICK_S)
    response = await harness.start()
    response.accept()
    with pytest.raises(ReplicaLostError):
        await harness.first
    assert (response.releases[0], serve.killed) == (True, ["r0"])


@on_a_loop
async def test_heartbeats_keep_a_slow_replica_alive(serve):
    harness = Harness(stall_s=5 * TICK_S)
    response = await harness.start()
    response.accept()
    report = harness.first
    for _ in range(10):
        await asyncio.sleep(2 * TICK_S)
        response.send(Progress())
        assert await report == Progress()
        report = asyncio.ensure_future(anext(harness.reports))
    report.cancel()
    assert serve.killed == []


@on_a_loop
async def test_a_wait_ends_at_its_limit_with_the_reason_and_kills_nothing(serve):
    serve.deploy("STARTING", pid=7)
    harness = Harness(queue_s=4 * TICK_S, stall_s=TICK_S)
    await harness.start()
    with pytest.raises(UnavailableError, match=r"after 0\.0625 s, it is still loading") as caught:
        await harness.first
    assert (caught.value.retry_after_s, serve.killed, await harness.queued()) == (10, [], 0)


@pytest.mark.parametrize(("requeued", "reason"), [(False, "broken"), (True, "after .* s, broken")])
@on_a_loop
async def test_a_failed_model_refuses_new_jobs_but_accepted_ones_wait(serve, requeued, reason):
    serve.deploy(status="DEPLOY_FAILED", message="broken")
    harness = Harness(queue_s=4 * TICK_S)
    await harness.start(requeued=requeued)
    with pytest.raises(UnavailableError, match=f"could answer: {reason}"):
        await harness.first


@pytest.mark.parametrize(("state", "reason"), [("HEALTHY", "vague"), ("DEPLOY_FAILED", "broken")])
@on_a_loop
async def test_an_error_of_rays_is_a_503_with_the_best_reason(serve, state, reason):
    serve.deploy(status=state, message="broken")
    harness = Harness()
    response = await harness.start(requeued=True)
    response.send(RayServeException("vague\nand long"))
    with pytest.raises(UnavailableError, match=f"could answer: {reason}$") as caught:
        await harness.first
    assert not isinstance(caught.value, ReplicaLostError)


@on_a_loop
async def test_the_routers_refusal_reaches_the_caller():
    harness = Harness()
    response = await harness.start()
    response.send(OverloadedError("full"))
    with pytest.raises(OverloadedError):
        await harness.first
    assert await harness.queued() == 0


@pytest.mark.parametrize(
    ("job", "is_large"),
    [
        (JOB, False),
        (Job([1], SamplingParams(), media={"pixel_values": b""}), True),
        (Job([1], SamplingParams(score_prompt=True)), True),
        (Job(range(500_001), SamplingParams()), True),
    ],
)
@on_a_loop
async def test_only_large_messages_leave_the_quick_path(job, is_large):
    response = await Harness().start(job)
    assert response.options.pop("_by_reference", False) == is_large
    assert response.options == {"method_name": "generate", "stream": True}
