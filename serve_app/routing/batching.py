"""Small calls made in groups, since Ray's cost is per call."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_ITEMS = 64
_PATIENCE_S = 0.05  # after this the next group leaves too, and another replica may take it


class Batcher(Generic[Item, Result]):
    """An item leaves at once, or else with all that come while the call before it runs."""

    def __init__(self, call: Callable[[list[Item]], Awaitable[list[Result]]]) -> None:
        self._call = call
        self._waiting: dict[asyncio.Future[Result], Item] = {}
        self._sending: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Task[None]] = set()

    async def submit(self, item: Item) -> Result:
        result = asyncio.Future[Result]()
        self._waiting[result] = item
        if self._sending is None:
            # In no request's context, or Ray would cancel the call when that client leaves.
            self._sending = asyncio.create_task(self._send_all(), context=contextvars.Context())
        try:
            return await result
        finally:
            self._waiting.pop(result, None)

    async def _send_all(self) -> None:
        while self._waiting:
            group = {key: self._waiting.pop(key) for key in list(self._waiting)[:_MOST_ITEMS]}
            call = asyncio.create_task(self._send(group))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
            await asyncio.wait([call], timeout=_PATIENCE_S)
        self._sending = None

    async def _send(self, group: dict[asyncio.Future[Result], Item]) -> None:
        try:
            results = await self._call(list(group.values()))
        except Exception as error:
            for future in group:
                if not future.done():
                    future.set_exception(error)
        else:
            for future, result in zip(group, results, strict=True):
                if not future.done():
                    future.set_result(result)
