import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.errors import OverloadedError
from serve_app.routing.dispatcher import Dispatcher, QueuedJob
from serve_app.types import Job, SamplingParams
from tests.support.loops import on_a_loop


class Harness:
    def __init__(self, replicas="a", max_batch=1, max_queue=100):
        self.dispatcher = Dispatcher("m", max_batch, max_queue)
        self.slots = {}
        self.dispatcher.set_replicas(replicas)

    async def ask(self, tenant="", prompt=(1,), requeued=False):
        queued = QueuedJob(Job(list(prompt), SamplingParams(), tenant=tenant), requeued)
        self.slots[queued] = asyncio.create_task(self.dispatcher.acquire(queued))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return queued

    def refused(self, queued):
        slot = self.slots[queued]
        ended = slot.done() and not slot.cancelled()
        return ended and isinstance(slot.exception(), OverloadedError)

    def order_of_service(self):
        served = []
        while running := [queued for queued in self.slots if queued.replica]:
            served.append(running[0])
            self.dispatcher.release(running[0])
        return served


@on_a_loop
async def test_a_new_replica_takes_the_backlog_at_once():
    harness = Harness(max_batch=2)
    jobs = [await harness.ask() for _ in range(5)]
    assert [queued.replica for queued in jobs] == ["a", "a", None, None, None]
    harness.dispatcher.set_replicas("ab")
    assert [queued.replica for queued in jobs] == ["a", "a", "b", "b", None]


@on_a_loop
async def test_keys_take_turns_and_a_resumed_job_goes_first():
    harness = Harness()
    for tenant in "xxxxyyz":
        await harness.ask(tenant)
    await harness.ask("r", requeued=True)
    assert "".join(queued.job.tenant for queued in harness.order_of_service()) == "xrxyzxyx"


@on_a_loop
async def test_a_free_slot_goes_to_the_key_that_has_fewest():
    harness = Harness(max_batch=2)
    _, other, waiting, late = [await harness.ask(tenant) for tenant in "xzxy"]
    harness.dispatcher.release(other)
    assert (waiting.replica, late.replica) == (None, "a")


@on_a_loop
async def test_a_key_gets_its_share_of_a_full_replica_and_no_more():
    harness = Harness(max_batch=6)
    for tenant in "x" * 7 + "y" * 4 + "z" * 3:
        await harness.ask(tenant)
    await harness.ask("x", requeued=True)
    await harness.ask("w")
    assert "".join(q.job.tenant for q in harness.slots if q.replica) == "xxxxxxyyyzzw"


@on_a_loop
async def test_nothing_is_preempted_while_another_replica_has_a_free_slot():
    harness, document = Harness("a", max_batch=4), range(4000)
    for tenant in "yxxx":
        await harness.ask(tenant, document)
    harness.dispatcher.set_replicas("ab")
    for _ in range(3):
        await harness.ask("z")
    assert (await harness.ask("y", document)).replica == "b"


@on_a_loop
async def test_one_key_cannot_fill_the_queue():
    harness = Harness(max_queue=2)
    hog = [await harness.ask("x") for _ in range(4)]
    assert [harness.refused(queued) for queued in hog] == [False, False, False, True]
    modest, second = await harness.ask("y"), await harness.ask("y")
    assert [harness.refused(queued) for queued in (*hog[1:3], modest, second)] == [0, 1, 0, 1]
    assert not harness.refused(await harness.ask("x", requeued=True))


@on_a_loop
async def test_nothing_is_refused_while_there_is_room_or_a_first_replica_is_coming():
    for replicas, room in (("ab", 6), ("", 3)):
        harness = Harness(replicas, max_batch=3, max_queue=0)
        harness.dispatcher.pause("a", 60)
        refusals = [harness.refused(await harness.ask()) for _ in range(room + 1)]
        assert refusals == [False] * room + [True]


@on_a_loop
async def test_chats_spread_and_then_go_back_to_their_replica():
    harness, system = Harness("ab", max_batch=16), [0] * 24
    chats = [await harness.ask(prompt=[*system, number]) for number in range(1, 9)]
    homes = [queued.replica for queued in chats]
    assert homes.count("a") == homes.count("b")
    for queued in chats:
        queued.answer += [5] * 40
        harness.dispatcher.release(queued)
    for queued, home in reversed(list(zip(chats, homes, strict=True))):
        assert (await harness.ask(prompt=[*queued.job.prompt, *queued.answer, 9])).replica == home


@on_a_loop
async def test_a_prefix_yields_to_load_and_belongs_to_one_key():
    harness, document = Harness("ab", max_batch=8), range(4000)
    assert [(await harness.ask("x", document)).replica for _ in range(6)] == [*"aaaaab"]
    assert (await harness.ask("y", document)).replica == "b"


@settings(max_examples=100)
@given(st.lists(st.tuples(st.sampled_from("aaaer"), st.integers(0, 50)), max_size=60))
@on_a_loop
async def test_no_job_waits_beside_a_free_slot_and_no_slot_is_lost(events):
    harness, names = Harness("0", max_batch=2, max_queue=3), ["0"]
    for index, (kind, number) in enumerate(events, 1):
        if kind == "a":
            await harness.ask(str(number % 3))
        elif kind == "e" and harness.slots:
            harness.dispatcher.release(list(harness.slots)[number % len(harness.slots)])
        elif kind == "r":
            names = [*names[number % 2 :], str(index)][: number % 3]
            harness.dispatcher.set_replicas(names)
        loads = [sum(queued.replica == name for queued in harness.slots) for name in names]
        assert loads == [replica.own_jobs for replica in harness.dispatcher.replicas.values()]
        assert all(load >= 2 for load in loads) or not harness.dispatcher.waiting
        assert all(load <= 3 for load in loads)  # two of one key, and one that preempts
    for queued in harness.slots:
        harness.refused(queued)
        harness.dispatcher.release(queued)
    assert not harness.dispatcher.waiting
    assert not any(replica.own_jobs for replica in harness.dispatcher.replicas.values())
