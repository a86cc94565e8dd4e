"""What chat and completion replies share: the envelope, usage, timing and errors."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Protocol

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from serve_app.errors import RequestError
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
    """Make it when the request arrives, since it keeps the time."""

    def __init__(self, body: GenerationBody, shape: Shape) -> None:
        self._body, self._shape = body, shape
        self._started, self._first_token_s = time.monotonic(), 0.0
        self._usages: dict[int, Usage] = {}  # by choice
        self._prompts: dict[int, tuple[int, Usage]] = {}  # each counts once, as its first choice
        self._read = self._cached = self._written = 0

    async def send(self, http: HttpRequest, prompts: Sequence[Generation]) -> Response:
        body, shape = self._body, self._shape
        generations = [prompt.variant(number) for prompt in prompts for number in range(body.n)]
        envelope = {
            "id": f"{shape.id_prefix}-{uuid.uuid4().hex}",
            "object": shape.chunk_object if body.stream else shape.whole_object,
            "created": int(time.time()),
            "model": prompts[0].request.model,
        }
        if body.stream:
            events = self._events(generations, envelope)
            return EventStream(events, lambda error: event(error_body(error)))
        return JSONResponse(envelope | await while_connected(http, self._whole(generations)))

    async def _whole(self, generations: Sequence[Generation]) -> Json:
        answers = [Delta() for _ in generations]
        async for index, delta in interleave(generations):
            self._note(index, delta)
            answers[index].extend(delta)
        choices = [{"index": i, **self._shape.whole(answer)} for i, answer in enumerate(answers)]
        return {"choices": choices, "usage": self._usage(), **self._timing()}

    async def _events(
        self, generations: Sequence[Generation], envelope: Json
    ) -> AsyncGenerator[str]:
        options, unfinished = self._body.stream_options, len(generations)
        async with aclosing(interleave(generations)) as deltas:
            async for index, delta in deltas:
                choice = {"index": index, **self._shape.chunk(delta, index not in self._usages)}
                self._note(index, delta)
                unfinished -= delta.finish_reason is not None
                counts = options.continuous_usage_stats or not (unfinished or options.include_usage)
                chunk = envelope | {"choices": [choice], "usage": self._usage() if counts else None}
                if unfinished:
                    yield event(chunk)
                    continue
                ending = event(chunk | self._timing())
                if options.include_usage:
                    ending += event(envelope | {"choices": [], "usage": self._usage()})
                yield f"{ending}data: [DONE]\n\n"

    def _note(self, index: int, delta: Delta) -> None:
        self._first_token_s = self._first_token_s or time.monotonic() - self._started
        prompt, usage = index // self._body.n, delta.usage
        self._written += (
            usage.completion_tokens - self._usages.get(index, Usage()).completion_tokens
        )
        self._usages[index] = usage
        first, counted = self._prompts.get(prompt, (index, Usage()))
        if index <= first:
            self._read += usage.prompt_tokens - counted.prompt_tokens
            self._cached += usage.cached_tokens - counted.cached_tokens
            self._prompts[prompt] = index, usage

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._read,
            "completion_tokens": self._written,
            "total_tokens": self._read + self._written,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }

    def _timing(self) -> Json:
        usage = self._usage()
        return {
            "response_time": self._first_token_s,
            "finish_time": time.monotonic() - self._started,
            "output_token": usage["completion_tokens"],
            "input_tokens": usage["prompt_tokens"],
        }


def token_text(piece: bytes) -> str:
    """A token as logprobs name it. Part of a character is spelt `bytes:\\xe4\\xbd`."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return token_bytes(piece)


def token_bytes(piece: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    }
