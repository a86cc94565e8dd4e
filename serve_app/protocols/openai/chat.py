"""POST /v1/chat/completions"""

import uuid
from collections.abc import Mapping
from typing import Any, ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.errors import RequestError
from serve_app.protocols.http import read_body
from serve_app.protocols.openai.conversation import Conversation
from serve_app.protocols.openai.replies import Reply, token_text
from serve_app.protocols.openai.schema import GenerationBody, TopLogprobs
from serve_app.protocols.wire import Count, Json
from serve_app.service import Service
from serve_app.types import CallDelta, Delta, Request


class ChatBody(GenerationBody, Conversation):
    """The body of a chat request."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationBody.unsupported,
        "suffix": ("",),
    }

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


async def create_chat_completion(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, ChatBody)
    card = service.card(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    chat = body.chat()
    request = Request(
        card.name,
        chat,
        body.sampling(
            card,
            prefers_greedy=chat.may_call_tools and body.n == 1,
            max_tokens=limit,
            logprobs=body.top_logprobs if body.logprobs else None,
        ),
        skip_special_tokens=body.skip_special_tokens,
        constraint=body.constraint(),
    )
    generation = await service.prepare(request)
    return await Reply(body, _ChatShape(body.uses_functions), [generation]).send(http)


class _ChatShape:
    """How a chat reply spells a choice."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, uses_functions: bool) -> None:
        self._uses_functions = uses_functions

    def whole(self, answer: Delta) -> Json:
        content = answer.text or (None if answer.calls else "")
        message = {"role": "assistant", "content": content, "refusal": None}
        return {"message": message | self._extras(answer), **self._ending(answer)}

    def chunk(self, delta: Delta, first: bool) -> Json:
        # The role rides with the first text, since benchmarks time the first chunk.
        role = {"role": "assistant"} if first else {}
        extras = self._extras(delta)
        content = {"content": delta.text} if delta.text or (first and not extras) else {}
        return {"delta": role | content | extras, **self._ending(delta)}

    def _extras(self, delta: Delta) -> Json:
        extras: Json = {}
        if delta.reasoning:  # clients know it by either name
            extras = {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning}
        if delta.calls and self._uses_functions:
            extras["function_call"] = _tool_call(delta.calls[0])["function"]
        elif delta.calls:
            extras["tool_calls"] = [_tool_call(call) for call in delta.calls]
        return extras

    def _ending(self, delta: Delta) -> Json:
        old = self._uses_functions and delta.finish_reason == "tool_calls"
        reason = "function_call" if old else delta.finish_reason
        return {"logprobs": _logprobs(delta), "finish_reason": reason}


def _tool_call(call: CallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {
        "index": call.index,
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": function,
    }


def _logprobs(delta: Delta) -> Json | None:
    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}

    content = [
        entry(token.piece, token.logprob) | {"top_logprobs": [entry(*p) for p in token.likeliest]}
        for token in delta.tokens
    ]
    return {"content": content, "refusal": None} if content else None
