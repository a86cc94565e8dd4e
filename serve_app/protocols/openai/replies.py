"""What chat and completion replies share: the envelope, usage, and errors."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from serve_app.errors import RequestError
from serve_app.protocols.http import EventStream, event, while_connected
from serve_app.protocols.openai.schema import GenerationBody
from serve_app.service import Generation
from serve_app.types import Delta, Usage

Json = dict[str, Any]


class Shape(Protocol):
    """How one route spells a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, answer: Delta) -> Json: ...

    def chunk(self, delta: Delta, first: bool) -> Json: ...


async def reply(
    http: HttpRequest, body: GenerationBody, generation: Generation, shape: Shape
) -> Response:
    envelope = {
        "id": f"{shape.id_prefix}-{uuid.uuid4().hex}",
        "object": shape.chunk_object if body.stream else shape.whole_object,
        "created": int(time.time()),
        "model": generation.request.model,
    }
    if body.stream:
        events = _events(generation, shape, envelope, body.stream_options.include_usage)
        return EventStream(events, lambda error: event(error_body(error)))
    answer = await while_connected(http, _collect(generation))
    choices = [_choice(shape.whole(answer), answer)]
    return JSONResponse(envelope | {"choices": choices, "usage": _usage(answer.usage)})


async def _events(
    generation: Generation, shape: Shape, envelope: Json, usage_apart: bool
) -> AsyncGenerator[str]:
    first = True
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            choices, usage = [_choice(shape.chunk(delta, first), delta)], _usage(delta.usage)
            text = event(envelope | {"choices": choices, "usage": None if usage_apart else usage})
            if usage and usage_apart:
                text += event(envelope | {"choices": [], "usage": usage})
            yield f"{text}data: [DONE]\n\n" if usage else text
            first = False


async def _collect(generation: Generation) -> Delta:
    deltas = [delta async for delta in generation.deltas()]
    tokens = [token for delta in deltas for token in delta.tokens]
    text = "".join(delta.text for delta in deltas)
    return Delta(text, tokens, deltas[-1].finish_reason, deltas[-1].usage)


def _choice(fields: Json, delta: Delta) -> Json:
    return {"index": 0, **fields, "finish_reason": delta.finish_reason}


def _usage(usage: Usage | None) -> Json | None:
    if usage is None:
        return None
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


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    }
