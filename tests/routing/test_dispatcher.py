import asyncio
import functools

from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.errors import OverloadedError
from serve_app.routing.dispatcher import Dispatcher, Ticket
from serve_app.types import Job, SamplingParams


def on_a_loop(test):
    return functools.wraps(test)(lambda *args, **named: asyncio.run(test(*args, **named)))


class Desk:
    def __init__(self, replicas="a", max_batch=1, max_queue=100):
        self.dispatcher, self.places = Dispatcher("m", max_batch, max_queue), {}
        self.dispatcher.set_replicas(replicas)

    async def ask(self, tenant="", prompt=(1,), again=False):
        ticket = Ticket(Job(list(prompt), SamplingParams(), tenant=tenant), again)
        self.places[ticket] = asyncio.create_task(self.dispatcher.place(ticket))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return ticket

    def refused(self, ticket):
        place = self.places[ticket]
        ended = place.done() and not place.cancelled()
        return ended and isinstance(place.exception(), OverloadedError)

    def order_of_service(self):
        served = []
        while running := [ticket for ticket in self.places if ticket.replica]:
            served.append(running[0])
            self.dispatcher.release(running[0])
        return served


@on_a_loop
async def test_a_new_replica_takes_the_backlog_at_once():
    desk = Desk(max_batch=2)
    tickets = [await desk.ask() for _ in range(5)]
    assert [ticket.replica for ticket in tickets] == ["a", "a", None, None, None]
    desk.dispatcher.set_replicas("ab")
    assert [ticket.replica for ticket in tickets] == ["a", "a", "b", "b", None]


@on_a_loop
async def test_keys_take_turns_and_a_resumed_job_goes_first():
    desk = Desk()
    for tenant in "xxxxyyz":
        await desk.ask(tenant)
    await desk.ask("r", again=True)
    assert "".join(ticket.job.tenant for ticket in desk.order_of_service()) == "xrxyzxyx"


@on_a_loop
async def test_a_free_place_goes_to_the_key_that_has_fewest():
    desk = Desk(max_batch=3)
    first, *_, waiting = [await desk.ask("x") for _ in range(4)]
    late = await desk.ask("y")
    desk.dispatcher.release(first)
    assert (waiting.replica, late.replica) == (None, "a")


@on_a_loop
async def test_one_key_cannot_fill_the_queue():
    desk = Desk(max_queue=2)
    hog = [await desk.ask("x") for _ in range(4)]
    assert [desk.refused(ticket) for ticket in hog] == [False, False, False, True]
    modest, second = await desk.ask("y"), await desk.ask("y")
    assert [desk.refused(ticket) for ticket in (*hog[1:3], modest, second)] == [0, 1, 0, 1]
    assert not desk.refused(await desk.ask("x", again=True))


@on_a_loop
async def test_nothing_is_refused_while_there_is_room_or_a_first_replica_is_coming():
    for replicas, room in (("ab", 6), ("", 3)):
        desk = Desk(replicas, max_batch=3, max_queue=0)
        desk.dispatcher.pause("a", 60)
        refusals = [desk.refused(await desk.ask()) for _ in range(room + 1)]
        assert refusals == [False] * room + [True]


@on_a_loop
async def test_chats_spread_and_then_go_back_to_their_replica():
    desk, system = Desk("ab", max_batch=16), [0] * 24
    chats = [await desk.ask(prompt=[*system, number]) for number in range(1, 9)]
    homes = [ticket.replica for ticket in chats]
    assert homes.count("a") == homes.count("b")
    for ticket in chats:
        ticket.answer += [5] * 40
        desk.dispatcher.release(ticket)
    for ticket, home in reversed(list(zip(chats, homes, strict=True))):
        assert (await desk.ask(prompt=[*ticket.job.prompt, *ticket.answer, 9])).replica == home


@on_a_loop
async def test_a_prefix_yields_to_load_and_belongs_to_one_key():
    desk, document = Desk("ab", max_batch=8), range(4000)
    assert [(await desk.ask("x", document)).replica for _ in range(6)] == [*"aaaaab"]
    assert (await desk.ask("y", document)).replica == "b"


@settings(max_examples=100)
@given(st.lists(st.tuples(st.sampled_from("aaaer"), st.integers(0, 50)), max_size=60))
@on_a_loop
async def test_no_job_waits_beside_a_free_place_and_no_place_is_lost(events):
    desk, names = Desk("0", max_batch=2, max_queue=3), ["0"]
    for index, (kind, number) in enumerate(events, 1):
        if kind == "a":
            await desk.ask(str(number % 3))
        elif kind == "e" and desk.places:
            desk.dispatcher.release(list(desk.places)[number % len(desk.places)])
        elif kind == "r":
            names = [*names[number % 2 :], str(index)][: number % 3]
            desk.dispatcher.set_replicas(names)
        loads = [sum(ticket.replica == name for ticket in desk.places) for name in names]
        assert loads == [replica.own for replica in desk.dispatcher.replicas.values()]
        assert all(load == 2 if desk.dispatcher.turns else load <= 2 for load in loads)
    for ticket in desk.places:
        desk.refused(ticket)
        desk.dispatcher.release(ticket)
    assert not desk.dispatcher.turns
    assert not any(replica.own for replica in desk.dispatcher.replicas.values())
