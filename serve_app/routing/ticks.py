"""Noticing that a stream is silent, without disturbing it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TypeVar

Item = TypeVar("Item")


async def with_ticks(items: AsyncIterator[Item], period_s: float) -> AsyncGenerator[Item | None]:
    """The items, and None after each period in which none came."""
    while True:
        next_item = asyncio.ensure_future(anext(items))
        try:
            while True:
                done, _ = await asyncio.wait([next_item], timeout=period_s)
                if done:
                    break
                yield None
        finally:
            if next_item.cancel():
                await asyncio.wait([next_item])
            elif not next_item.cancelled():
                next_item.exception()  # or asyncio would log that nobody looked
        try:
            item = next_item.result()
        except StopAsyncIteration:
            return
        yield item
