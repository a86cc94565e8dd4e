"""Each model's tool format, for /status."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from serve_app.errors import RequestError

Info = Callable[[str], Awaitable[dict[str, Any]]]  # of a model's tokenizer

_PATIENCE_S = 1.0  # /status has to answer even if the tokenizer does not


class ToolFormatNames:
    """Asks the tokenizer for each model's format until it has answered once."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._asking: asyncio.Task[None] | None = None

    async def names(self, info: Info, models: Sequence[str]) -> dict[str, str]:
        """By model, as far as they are known."""
        unknown = [model for model in models if model not in self._names]
        if unknown and (self._asking is None or self._asking.done()):
            self._asking = asyncio.create_task(self._ask(info, unknown))
            await asyncio.wait([self._asking], timeout=_PATIENCE_S)
        return self._names

    async def _ask(self, info: Info, models: Sequence[str]) -> None:
        for model in models:
            with suppress(RequestError):
                self._names[model] = (await info(model))["tool_format"]
