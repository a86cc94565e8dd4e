"""For protocols whose every frame repeats the whole answer so far."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from serve_app.service import Generation

_CHARACTERS_PER_S = 20_000  # so frames get rarer as they get longer


async def texts_so_far(generation: Generation) -> AsyncGenerator[str]:
    """The last text is the whole answer. There is one even if that is empty."""
    text = ""
    sent = None
    due = 0.0
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            text += delta.text
            if text != sent and (delta.finish_reason or time.monotonic() >= due):
                sent = text
                due = time.monotonic() + len(text) / _CHARACTERS_PER_S
                yield text
