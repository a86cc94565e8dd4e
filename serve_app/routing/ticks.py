"""Noticing that a stream is silent, without disturbing it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TypeVar

Item = TypeVar("Item")


async def with_ticks(items: AsyncIterator[Item], period_s: float) -> AsyncGenerator[Item | None]:
    """The items, and None after each period in which none came."""
    while True:
        coming = asyncio.ensure_future(anext(items))
        try:
            while not (await asyncio.wait([coming], timeout=period_s))[0]:
                yield None
        finally:
            if coming.cancel():
                await asyncio.wait([coming])
            elif not coming.cancelled():
                coming.exception()  # or asyncio would log that nobody looked
        try:
            item = coming.result()
        except StopAsyncIteration:
            return
        yield item
