"""Several answers to one request, run side by side."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from serve_app.service import Generation
from serve_app.types import Delta


async def interleave(generations: Sequence[Generation]) -> AsyncGenerator[tuple[int, Delta]]:
    """Deltas as they come, each with its generation's index. One failure ends them all."""
    if len(generations) == 1:  # it needs no task and no queue
        async with aclosing(generations[0].deltas()) as deltas:
            async for delta in deltas:
                yield 0, delta
        return
    at_once = generations[0].replicas.max_batch  # so that one request cannot fill the queue
    arrivals: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue(at_once)
    waiting = iter(enumerate(generations))

    async def work() -> None:
        try:
            for index, generation in waiting:
                async with aclosing(generation.deltas()) as deltas:
                    async for delta in deltas:
                        await arrivals.put((index, delta))
        except Exception as error:
            await arrivals.put(error)

    workers = [asyncio.create_task(work()) for _ in generations[:at_once]]
    unfinished = len(generations)
    try:
        while unfinished:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            unfinished -= arrival[1].finish_reason is not None
            yield arrival
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
