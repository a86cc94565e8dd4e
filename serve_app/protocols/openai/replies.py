"""What chat and completion replies share: the envelope, usage, timing and errors."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Protocol

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from serve_app.protocols.error_shapes import openai_error
from serve_app.protocols.http import EventStream, event, while_connected
from serve_app.protocols.openai.choices import interleave
from serve_app.protocols.openai.schema import GenerationBody
from serve_app.protocols.wire import Json
from serve_app.service import Generation
from serve_app.types import Delta, Usage


class Shape(Protocol):
    """How one route spells a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, answer: Delta) -> Json: ...

    def chunk(self, delta: Delta, first: bool) -> Json: ...


class Reply:
    """The reply to a chat or completion request, streamed or whole."""

    def __init__(self, body: GenerationBody, shape: Shape, prompts: Sequence[Generation]) -> None:
        self._body = body
        self._shape = shape
        self._record = prompts[0].record
        self._generations = [prompt.variant(n) for prompt in prompts for n in range(body.n)]
        self._envelope = {
            "id": f"{shape.id_prefix}-{uuid.uuid4().hex}",
            "object": shape.chunk_object if body.stream else shape.whole_object,
            "created": int(time.time()),
            "model": prompts[0].request.model,
        }

    async def send(self, http: HttpRequest) -> Response:
        if self._body.stream:
            return EventStream(self._events(), lambda error: event(openai_error(error)))
        return JSONResponse(await while_connected(http, self._whole()))

    async def _whole(self) -> Json:
        answers = [Delta() for _ in self._generations]
        async for index, delta in interleave(self._generations):
            answers[index].extend(delta)
        choices = [{"index": i, **self._shape.whole(answer)} for i, answer in enumerate(answers)]
        return self._object(choices, self._record.usage) | self._timing()

    async def _events(self) -> AsyncGenerator[str]:
        continuous = self._body.stream_options.continuous_usage_stats
        unfinished = len(self._generations)
        begun: set[int] = set()
        async with aclosing(interleave(self._generations)) as deltas:
            async for index, delta in deltas:
                choice = {"index": index, **self._shape.chunk(delta, first=index not in begun)}
                begun.add(index)
                unfinished -= delta.finish_reason is not None
                if unfinished:
                    yield event(self._object([choice], delta.usage if continuous else None))
                else:
                    yield self._last_events(choice)

    def _last_events(self, choice: Json) -> str:
        options = self._body.stream_options
        usage = self._record.usage
        beside_choice = options.continuous_usage_stats or not options.include_usage
        events = event(self._object([choice], usage if beside_choice else None) | self._timing())
        if options.include_usage:
            events += event(self._object([], usage))
        return f"{events}data: [DONE]\n\n"

    def _object(self, choices: list[Json], usage: Usage | None) -> Json:
        return self._envelope | {"choices": choices, "usage": usage and _usage(usage)}

    def _timing(self) -> Json:
        record = self._record
        now = time.monotonic()
        return {
            "response_time": (record.first_token_at or now) - record.arrived_at,
            "finish_time": now - record.arrived_at,
            "output_token": record.completion_tokens,
            "input_tokens": record.prompt_tokens,
        }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def token_text(piece: bytes) -> str:
    """A token as logprobs name it. Part of a character is spelt `bytes:\\xe4\\xbd`."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return token_bytes(piece)


def token_bytes(piece: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
