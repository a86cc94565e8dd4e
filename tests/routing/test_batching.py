import asyncio

import pytest

from serve_app.routing import batching
from serve_app.routing.batching import Batcher
from tests.support.loops import on_a_loop, settle


class Callee:
    def __init__(self):
        self.groups = []
        self.calls = []
        self._batcher = Batcher(self._call)

    async def _call(self, items):
        self.groups.append(items)
        self.calls.append(asyncio.Future())
        await self.calls[-1]
        return [item.upper() for item in items]

    async def submit(self, items):
        tasks = [asyncio.create_task(self._batcher.submit(item)) for item in items]
        await settle()
        return tasks

    async def answer(self):
        self.calls[-1].set_result(None)
        await settle()


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(batching, "_PATIENCE_S", 3600)


@on_a_loop
async def test_items_that_come_during_a_call_share_the_next_but_for_those_that_leave():
    callee = Callee()
    a, b, c, d = [task for item in "abcd" for task in await callee.submit(item)]
    c.cancel()
    await settle()
    await callee.answer()
    b.cancel()
    await callee.answer()
    assert (callee.groups, await a, await d) == ([["a"], ["b", "d"]], "A", "D")


@on_a_loop
async def test_a_failed_call_fails_its_own_items_only():
    callee = Callee()
    failing = await callee.submit("ab")
    [later] = await callee.submit("c")
    callee.calls[0].set_exception(OSError())
    await settle()
    await callee.answer()
    assert ([type(task.exception()) for task in failing], await later) == ([OSError] * 2, "C")


@on_a_loop
async def test_a_call_that_hangs_holds_up_no_later_one_and_none_is_large(monkeypatch):
    monkeypatch.setattr(batching, "_PATIENCE_S", 0)
    callee = Callee()
    await callee.submit("a" * 100)
    assert [len(group) for group in callee.groups] == [64, 36]
