"""POST /v1/responses, without stored state."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.errors import RequestError
from serve_app.protocols.http import read_body
from serve_app.protocols.openai.replies import error_body
from serve_app.protocols.openai.responses_request import ResponsesBody
from serve_app.protocols.output_items import OutputItem, reply_in_items
from serve_app.protocols.wire import Json
from serve_app.service import Service
from serve_app.types import Delta, Request

_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


async def create_response(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, ResponsesBody)
    request = body.request(service.card(body.model))
    generation = await service.prepare(request)
    return await reply_in_items(http, generation, _ResponseEncoder(body, request), body.stream)


class _ResponseEncoder:
    """Writes an answer as the events of one response."""

    def __init__(self, body: ResponsesBody, request: Request) -> None:
        self._id = uuid.uuid4().hex
        self._numbers = itertools.count()
        choice = body.tool_choice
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
            "tool_choice": {"type": "function", "name": choice.name}
            if choice.name
            else choice.mode,
            **body.model_dump(include={"instructions", "max_output_tokens", "metadata"}),
            **json.loads(body.model_dump_json(include={"tools", "parallel_tool_calls"})),  # no NaN
        }

    def begin(self, first: Delta) -> Iterator[Json]:
        yield self._event("response.created", response=self.whole)
        yield self._event("response.in_progress", response=self.whole)

    def open(self, item: OutputItem) -> Iterator[Json]:
        added = self._item(item, "in_progress")
        yield self._event("response.output_item.added", output_index=item.index, item=added)
        if item.kind != "call":
            yield self._event("response.content_part.added", **self._place(item), part=_part(item))

    def grow(self, item: OutputItem, text: str) -> Iterator[Json]:
        yield self._content_event(item, "delta", delta=text)

    def close(self, item: OutputItem) -> Iterator[Json]:
        if item.kind == "call":
            yield self._content_event(item, "done", name=item.name, arguments=item.text)
        else:
            yield self._content_event(item, "done", text=item.text)
            yield self._event("response.content_part.done", **self._place(item), part=_part(item))
        done = self._item(item, "completed")
        self.whole["output"].append(done)
        yield self._event("response.output_item.done", output_index=item.index, item=done)

    def end(self, last: Delta) -> Iterator[Json]:
        self._finish(last)
        yield self._event(f"response.{self.whole['status']}", response=self.whole)

    def fail(self, error: RequestError) -> Iterator[Json]:
        body = error_body(error)  # the SDK raises on the nested spelling
        yield self._event(
            "error", **body, message=error.message, code=error.code, param=error.field
        )

    def _content_event(self, item: OutputItem, stage: str, **fields: object) -> Json:
        scores: Json = {"logprobs": []} if item.kind == "text" else {}
        kind = f"response.{_EVENTS[item.kind]}.{stage}"
        return self._event(kind, **self._place(item), **scores, **fields)

    def _place(self, item: OutputItem) -> Json:
        place = {"item_id": self._item_id(item), "output_index": item.index}
        return place if item.kind == "call" else place | {"content_index": 0}

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _item_id(self, item: OutputItem) -> str:
        prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}[item.kind]
        return f"{prefix}_{self._id}{item.index}"

    def _item(self, item: OutputItem, status: str) -> Json:
        common = {"id": self._item_id(item), "status": status}
        content = [_part(item)] if status == "completed" else []
        if item.kind == "text":
            return {**common, "type": "message", "role": "assistant", "content": content}
        if item.kind == "reasoning":
            return {**common, "type": "reasoning", "summary": [], "content": content}
        call = {"call_id": f"call_{self._id[:20]}{item.index}", "name": item.name}
        return {**common, "type": "function_call", **call, "arguments": item.text}

    def _finish(self, last: Delta) -> None:
        usage = last.usage
        self.whole["status"] = "completed"
        if last.finish_reason == "length":
            self.whole["status"] = self.whole["output"][-1]["status"] = "incomplete"
            self.whole["incomplete_details"] = {"reason": "max_output_tokens"}
        self.whole["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _part(item: OutputItem) -> Json:
    part = {"type": _EVENTS[item.kind], "text": item.text}
    return {**part, "annotations": []} if item.kind == "text" else part
