import asyncio
import functools


def on_a_loop(test):
    """Let pytest run an `async def` test."""
    return functools.wraps(test)(lambda *args, **named: asyncio.run(test(*args, **named)))


async def settle():
    """Let every task that can run without waiting for time or a thread do so."""
    for _ in range(10):
        await asyncio.sleep(0)
