"""An answer as a list of items, which is how the Responses and Anthropic APIs see it."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal, Protocol

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from serve_app.errors import RequestError
from serve_app.protocols.http import EventStream, event, while_connected
from serve_app.protocols.wire import Json
from serve_app.service import Generation
from serve_app.types import Delta


@dataclass
class OutputItem:
    """A run of reasoning, a run of text, or one tool call."""

    kind: Literal["reasoning", "text", "call"]
    text: str = ""  # so far; a call's is its arguments
    name: str | None = None  # of the tool
    index: int = 0
    is_cut_short: bool = False  # by the limit on tokens


class EventEncoder(Protocol):
    """Writes an answer as one API's events.

    `begin` comes once, each item then opens, grows and closes, and `end` comes last.
    """

    whole: Json  # after `end`, the unstreamed reply

    def begin(self, first: Delta) -> Iterator[Json]: ...

    def open(self, item: OutputItem) -> Iterator[Json]: ...

    def grow(self, item: OutputItem, text: str) -> Iterator[Json]: ...

    def close(self, item: OutputItem) -> Iterator[Json]: ...

    def end(self, last: Delta) -> Iterator[Json]: ...

    def fail(self, error: RequestError) -> Iterator[Json]: ...

    def keep_alive(self) -> Iterator[Json]:
        """Real events, since these APIs' clients take no comment line for a sign of life."""
        ...


async def reply_in_items(
    http: Request, generation: Generation, encoder: EventEncoder, stream: bool
) -> Response:
    frames = _frames(generation, encoder)
    if stream:
        return EventStream(
            frames,
            on_error=lambda error: _as_frames(encoder.fail(error)),
            on_silence=lambda: _as_frames(encoder.keep_alive()),
        )
    await while_connected(http, _exhaust(frames))
    return JSONResponse(encoder.whole)


class _ItemSplitter:
    """Cuts an answer's deltas into items, and has the encoder write each change."""

    def __init__(self, encoder: EventEncoder) -> None:
        self._encoder = encoder
        self._item: OutputItem | None = None

    def events(self, delta: Delta) -> Iterator[Json]:
        pieces = _pieces(delta)
        if self._item is None and (pieces or delta.finish_reason):
            yield from self._encoder.begin(delta)
            pieces = pieces or [OutputItem("text")]  # even an empty answer has one item
        for piece in pieces:
            yield from self._add(piece)
        if self._item and delta.finish_reason:
            self._item.is_cut_short = delta.finish_reason == "length"
            yield from self._encoder.close(self._item)
            yield from self._encoder.end(delta)

    def _add(self, piece: OutputItem) -> Iterator[Json]:
        item = self._item
        if item is None or piece.kind != item.kind or piece.name:
            if item:
                yield from self._encoder.close(item)
            index = item.index + 1 if item else 0
            item = self._item = OutputItem(piece.kind, name=piece.name, index=index)
            yield from self._encoder.open(item)
        if piece.text:
            item.text += piece.text
            yield from self._encoder.grow(item, piece.text)


def _pieces(delta: Delta) -> list[OutputItem]:
    prose = [OutputItem("reasoning", delta.reasoning), OutputItem("text", delta.text)]
    calls = [OutputItem("call", call.arguments, call.name) for call in delta.calls]
    continues_call = bool(calls) and calls[0].name is None
    pieces = calls + prose if continues_call else prose + calls
    return [piece for piece in pieces if piece.text or piece.name]


async def _frames(generation: Generation, encoder: EventEncoder) -> AsyncGenerator[str]:
    splitter = _ItemSplitter(encoder)
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            if text := _as_frames(splitter.events(delta)):
                yield text


def _as_frames(events: Iterator[Json]) -> str:
    return "".join(event(data, data["type"]) for data in events)


async def _exhaust(frames: AsyncGenerator[str]) -> None:
    async with aclosing(frames):
        async for _ in frames:
            pass
