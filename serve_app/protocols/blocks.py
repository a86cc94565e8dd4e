"""An answer as a list of blocks, which is how the Responses and Anthropic APIs see it."""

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
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str | None = None  # of the tool
    text: str = ""  # so far; a call's is its arguments


@dataclass(frozen=True)
class Change:
    """`begin` comes once, each block then opens, grows and closes, and `end` comes last."""

    kind: Literal["begin", "open", "grow", "close", "end"]
    block: Block
    delta: Delta
    text: str = ""


async def changes(generation: Generation) -> AsyncGenerator[Iterator[Change]]:
    """The changes that each delta brings. Use up one iterator before asking for the next."""
    block, begun = Block(-1, "text"), False

    def apply(delta: Delta) -> Iterator[Change]:
        nonlocal block, begun
        if not begun:
            begun = True
            yield Change("begin", block, delta)
        for piece in _pieces(delta, is_empty=block.index < 0):
            if block.index < 0 or piece.kind != block.kind or piece.name:
                if block.index >= 0:
                    yield Change("close", block, delta)
                block = Block(block.index + 1, piece.kind, piece.name)
                yield Change("open", block, delta)
            if piece.text:
                block.text += piece.text
                yield Change("grow", block, delta, piece.text)
        if delta.finish_reason:
            yield Change("close", block, delta)
            yield Change("end", block, delta)

    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            yield apply(delta)


def _pieces(delta: Delta, is_empty: bool) -> list[Block]:
    pieces = [Block(0, "reasoning", text=delta.reasoning), Block(0, "text", text=delta.text)]
    pieces += [Block(0, "call", call.name, call.arguments) for call in delta.calls]
    pieces = [piece for piece in pieces if piece.text or piece.name]
    # Even an empty answer has one block.
    return pieces or ([Block(0, "text")] if is_empty and delta.finish_reason else [])


class Narrator(Protocol):
    """One API's events for an answer. Once that has ended, `whole` is the unstreamed reply."""

    whole: Json

    def events(self, change: Change) -> Iterator[Json]: ...

    def error_event(self, error: RequestError) -> Json: ...


async def narrate(
    http: Request, generation: Generation, narrator: Narrator, stream: bool
) -> Response:
    def frame(data: Json) -> str:
        return event(data, data["type"])

    async def frames() -> AsyncGenerator[str]:
        async with aclosing(changes(generation)) as batches:
            async for batch in batches:
                yield "".join(frame(data) for change in batch for data in narrator.events(change))

    async def run() -> None:
        async with aclosing(changes(generation)) as batches:
            async for batch in batches:
                for change in batch:
                    list(narrator.events(change))  # which builds `whole`

    if stream:
        return EventStream(frames(), lambda error: frame(narrator.error_event(error)))
    await while_connected(http, run())
    return JSONResponse(narrator.whole)
