"""POST /v1/responses, without stored state."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.errors import RequestError
from serve_app.protocols.error_shapes import openai_error
from serve_app.protocols.http import read_body
from serve_app.protocols.openai.responses_request import ResponsesBody
from serve_app.protocols.openai.responses_tools import Toolbox, custom_input
from serve_app.protocols.output_items import OutputItem, reply_in_items
from serve_app.protocols.wire import Json
from serve_app.service import Service
from serve_app.types import Delta, Request, Usage


class _ItemType(NamedTuple):
    """What this API calls one kind of item, and its parts."""

    name: str
    id_prefix: str
    content: str  # in the names of events, and the type of its part if it has one
    field: str  # that holds its text


_MESSAGE = _ItemType("message", "msg", "output_text", "text")
_REASONING = _ItemType("reasoning", "rs", "reasoning_text", "text")
_FUNCTION_CALL = _ItemType("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM_CALL = _ItemType("custom_tool_call", "ctc", "custom_tool_call_input", "input")


async def create_response(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, ResponsesBody)
    toolbox = Toolbox(body.tools)
    request = body.request(service.card(body.model), toolbox)
    generation = await service.prepare(request)
    encoder = _ResponseEncoder(body, request, toolbox)
    return await reply_in_items(http, generation, encoder, body.stream)


class _ResponseEncoder:
    """Writes an answer as the events of one response."""

    def __init__(self, body: ResponsesBody, request: Request, toolbox: Toolbox) -> None:
        self._id = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._client_names = toolbox.client_names
        self._is_announced = False
        self._num_sent = 0  # characters of the open item's text
        choice = body.tool_choice
        named_choice = {"type": "function", "name": choice.name}
        self.whole: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "store": False,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "tool_choice": named_choice if choice.name else choice.mode,
            **body.model_dump(include={"instructions", "max_output_tokens", "metadata"}),
            **json.loads(body.model_dump_json(include={"tools", "parallel_tool_calls"})),  # no NaN
        }

    def begin(self, first: Delta) -> Iterator[Json]:
        return self.keep_alive()

    def keep_alive(self) -> Iterator[Json]:
        if not self._is_announced:
            self._is_announced = True
            yield self._event("response.created", response=self.whole)
        yield self._event("response.in_progress", response=self.whole)

    def open(self, item: OutputItem) -> Iterator[Json]:
        self._num_sent = 0
        added = self._item(item, "in_progress")
        yield self._event("response.output_item.added", output_index=item.index, item=added)
        if item.kind != "call":
            part = self._part(item)
            yield self._event("response.content_part.added", **self._place(item), part=part)

    def grow(self, item: OutputItem, text: str) -> Iterator[Json]:
        if new := self._text(item)[self._num_sent :]:
            self._num_sent += len(new)
            yield self._content_event(item, "delta", {"delta": new})

    def close(self, item: OutputItem) -> Iterator[Json]:
        done = self._item(item, "incomplete" if item.is_cut_short else "completed")
        content = {self._type(item).field: self._text(item)}
        if item.kind == "call":
            yield self._content_event(item, "done", content | {"name": done["name"]})
        else:
            yield self._content_event(item, "done", content)
            part = self._part(item)
            yield self._event("response.content_part.done", **self._place(item), part=part)
        self.whole["output"].append(done)
        yield self._event("response.output_item.done", output_index=item.index, item=done)

    def end(self, last: Delta) -> Iterator[Json]:
        self.whole |= {"status": "completed", "usage": _usage(last.usage)}
        if last.finish_reason == "length":
            self.whole["status"] = "incomplete"
            self.whole["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(f"response.{self.whole['status']}", response=self.whole)

    def fail(self, error: RequestError) -> Iterator[Json]:
        """The SDK raises on the first event, by its nested spelling. Codex reads the second."""
        fields = {"message": error.message, "code": error.code, "param": error.field}
        yield self._event("error", **openai_error(error), **fields)
        cause = {"code": error.code or "server_error", "message": error.message}
        self.whole |= {"status": "failed", "error": cause}
        yield self._event("response.failed", response=self.whole)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _content_event(self, item: OutputItem, stage: str, fields: Json) -> Json:
        scores: Json = {"logprobs": []} if item.kind == "text" else {}
        kind = f"response.{self._type(item).content}.{stage}"
        return self._event(kind, **self._place(item), **scores, **fields)

    def _type(self, item: OutputItem) -> _ItemType:
        if item.name:
            return _CUSTOM_CALL if self._client_names[item.name].is_custom else _FUNCTION_CALL
        return _MESSAGE if item.kind == "text" else _REASONING

    def _text(self, item: OutputItem) -> str:
        return custom_input(item.text) if self._type(item) is _CUSTOM_CALL else item.text

    def _item_id(self, item: OutputItem) -> str:
        return f"{self._type(item).id_prefix}_{self._id}{item.index}"

    def _place(self, item: OutputItem) -> Json:
        place = {"item_id": self._item_id(item), "output_index": item.index}
        return place if item.kind == "call" else place | {"content_index": 0}

    def _part(self, item: OutputItem) -> Json:
        part = {"type": self._type(item).content, "text": item.text}
        return {**part, "annotations": []} if item.kind == "text" else part

    def _item(self, item: OutputItem, status: str) -> Json:
        kind = self._type(item)
        fields: Json = {"id": self._item_id(item), "type": kind.name, "status": status}
        if item.name:
            tool = self._client_names[item.name]
            fields |= {"call_id": f"call_{self._id[:20]}{item.index}", "name": tool.name}
            fields |= {"namespace": tool.namespace} if tool.namespace else {}
            return fields | {kind.field: self._text(item)}
        fields["content"] = [] if status == "in_progress" else [self._part(item)]
        if kind is _MESSAGE:
            return fields | {"role": "assistant"}
        return fields | {"summary": []}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
