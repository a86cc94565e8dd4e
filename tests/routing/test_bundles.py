import asyncio
import random

import pytest

from serve_app.routing import bundles
from serve_app.routing.bundles import Bundler, Inbox, Outbox, deliver
from tests.support.loops import on_a_loop, settle


class Link:
    """Streams from one process to another. The test decides when each message arrives."""

    def __init__(self, streams):
        self.received = [[] for _ in range(streams)]
        self.inboxes = [Inbox(items.append) for items in self.received]
        self.direct = [[] for _ in range(streams)]
        self.calls = []  # each bundle, and the future that ends its call
        bundler = Bundler(self._call)
        self.outboxes = [
            Outbox(bundler, inbox.id, messages.append)
            for inbox, messages in zip(self.inboxes, self.direct, strict=True)
        ]

    async def _call(self, bundle):
        self.calls.append((bundle, asyncio.Future()))
        await self.calls[-1][1]

    async def send_on_all(self, item, directly=False):
        for outbox in self.outboxes:
            outbox.send(item, directly)
        await settle()

    async def finish_call(self, arrives=True, succeeds=True):
        bundle, call = self.calls.pop()
        if arrives:
            await asyncio.to_thread(deliver, bundle)
        call.set_result(None) if succeeds else call.set_exception(OSError())
        await settle()

    def finish_direct_messages(self):
        for inbox, messages in zip(self.inboxes, self.direct, strict=True):
            while messages:
                inbox.receive(messages.pop(0))


@on_a_loop
async def test_many_streams_share_a_call_and_what_comes_meanwhile_shares_the_next():
    link = Link(256)
    for item in "abc":
        await link.send_on_all(item)
    assert len(link.calls) == 1
    await link.finish_call()
    assert link.received == [["a"]] * 256
    await link.finish_call()
    assert (link.received, link.calls, link.direct) == ([list("abc")] * 256, [], [[]] * 256)


@on_a_loop
async def test_a_few_streams_use_their_own_calls():
    link = Link(3)
    await link.send_on_all("a")
    assert (link.calls, link.direct) == ([], [[[(0, "a")]]] * 3)


@on_a_loop
async def test_a_bundle_that_never_arrives_is_sent_directly(monkeypatch):
    monkeypatch.setattr(bundles, "_DELIVERY_S", 0)
    link = Link(4)
    await link.send_on_all("a")
    link.finish_direct_messages()
    assert link.received == [["a"]] * 4


@on_a_loop
async def test_a_closed_stream_costs_the_others_nothing():
    link = Link(4)
    await link.send_on_all("a")
    link.inboxes[0].close()
    await link.finish_call()
    assert link.received == [[], ["a"], ["a"], ["a"]]


@pytest.mark.parametrize("seed", range(20))
@on_a_loop
async def test_each_item_arrives_once_and_in_order_whatever_overtakes_or_fails(seed):
    chance = random.Random(seed)
    link = Link(5)
    outcomes = [(True, True), (True, True), (True, False), (False, False)]
    for item in range(30):
        await link.send_on_all(item, directly=chance.random() < 0.2)
        if link.calls and chance.random() < 0.6:
            await link.finish_call(*chance.choice(outcomes))
        if chance.random() < 0.3:
            link.finish_direct_messages()
    await link.send_on_all(30, directly=True)
    link.finish_direct_messages()
    assert link.received == [list(range(31))] * 5
