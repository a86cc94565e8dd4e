"""POST /v1/messages and /v1/messages/count_tokens"""

import uuid
from collections.abc import Iterator

from pydantic_core import from_json
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.errors import RequestError
from serve_app.protocols.anthropic.request import CountBody, MessagesBody
from serve_app.protocols.error_shapes import anthropic_error
from serve_app.protocols.http import read_body
from serve_app.protocols.output_items import OutputItem, reply_in_items
from serve_app.protocols.wire import Json
from serve_app.service import Service
from serve_app.types import Delta, Usage

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def create_message(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, MessagesBody)
    request = body.request(service.card(body.model))
    generation = await service.prepare(request)
    return await reply_in_items(http, generation, _MessageEncoder(request.model), body.stream)


async def count_tokens(service: Service, http: HttpRequest) -> Json:
    body = await read_body(http, CountBody)
    encoded = await service.tokenizers.encode(service.card(body.model).base, body.chat(), None)
    return {"input_tokens": len(encoded.tokens)}


class _MessageEncoder:
    """Writes an answer as the events of one message."""

    def __init__(self, model: str) -> None:
        self._id = uuid.uuid4().hex[:24]
        self.whole: Json = {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def begin(self, first: Delta) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole | {"usage": _usage(first.usage)}}

    def open(self, item: OutputItem) -> Iterator[Json]:
        block = self._content(item)
        yield {"type": "content_block_start", "index": item.index, "content_block": block}

    def grow(self, item: OutputItem, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[item.kind]
        delta = {"type": kind, field: text}
        yield {"type": "content_block_delta", "index": item.index, "delta": delta}

    def close(self, item: OutputItem) -> Iterator[Json]:
        self.whole["content"].append(self._content(item))
        yield {"type": "content_block_stop", "index": item.index}

    def end(self, last: Delta) -> Iterator[Json]:
        reason = (
            "stop_sequence" if last.stop_string else _STOP_REASONS[last.finish_reason or "stop"]
        )
        ending = {"stop_reason": reason, "stop_sequence": last.stop_string}
        self.whole |= {**ending, "usage": _usage(last.usage)}
        yield {"type": "message_delta", "delta": ending, "usage": self.whole["usage"]}
        yield {"type": "message_stop"}

    def fail(self, error: RequestError) -> Iterator[Json]:
        yield anthropic_error(error)

    def keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def _content(self, item: OutputItem) -> Json:
        if item.kind == "text":
            return {"type": "text", "text": item.text}
        if item.kind == "reasoning":
            return {"type": "thinking", "thinking": item.text, "signature": ""}
        try:
            arguments = from_json(item.text, allow_inf_nan=False, allow_partial=True)
        except ValueError:  # none yet
            arguments = {}
        call_id = f"toolu_{self._id}{item.index}"
        return {"type": "tool_use", "id": call_id, "name": item.name, "input": arguments}


def _usage(usage: Usage) -> Json:
    # Here, input tokens are only those that were not cached.
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
