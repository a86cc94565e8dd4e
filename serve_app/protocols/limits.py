"""What keeps a large request from costing the others: the config's limits, and a thread."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationInfo

from serve_app.config import MAX_JSON_DEPTH, Limits
from serve_app.errors import RequestError, TooLargeError
from serve_app.text.grammars.limits import is_deeper

Parsed = TypeVar("Parsed")

_SMALL_BYTES = 32 << 10


@dataclass(frozen=True)
class AtMost:
    """A validator for a number or a length. Unlike pydantic's own, it counts before it reads."""

    limit: str | int  # a key of the config's limits, or the limit itself

    def under(self, limits: Any) -> int:
        return getattr(limits, self.limit) if isinstance(self.limit, str) else self.limit

    def __call__(self, value: Any, info: ValidationInfo) -> Any:
        most = self.under(info.context)
        if isinstance(value, list | dict) and len(value) > most:
            raise ValueError(f"it may have {most} items at most")
        if isinstance(value, int | float) and value > most:
            raise ValueError(f"it may be {most} at most")
        return value


async def parse_aside(size: int, parse: Callable[..., Parsed], *arguments: Any) -> Parsed:
    """A large request is parsed on a thread, so that running streams go on."""
    if size < _SMALL_BYTES:
        return parse(*arguments)
    return await asyncio.to_thread(parse, *arguments)


def check_counts(raw: bytearray, limits: Limits) -> None:
    """Refuse a body whose parsing alone would hold the GIL for a second."""
    most = max(50_000, 5 * limits.messages)
    if len(raw) < 2 * most:
        return
    text = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = text == ord('"')
    outside_strings = ~np.logical_xor.accumulate(quotes)
    for kind, marks, limit in (
        ("objects", text == ord("{"), most),
        ("arrays", text == ord("["), 10 * most),
        ("strings", quotes, 10 * most),  # their closing quotes
        ("values", text == ord(","), 25 * most),  # enough for a prompt of 2**20 token ids
    ):
        count = np.count_nonzero(marks & outside_strings) + (kind == "values")  # one has no comma
        if count > limit:
            raise TooLargeError(f"The request body has more than {limit} JSON {kind}.")


def check_depth(data: Any, limits: Limits) -> None:
    # At its own limit the parser has checked, and far faster.
    if limits.json_depth < MAX_JSON_DEPTH and is_deeper(data, limits.json_depth + 1):
        raise RequestError(f"The request's JSON is nested deeper than {limits.json_depth} levels.")
