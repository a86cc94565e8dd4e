"""POST /v1/responses, without stored state."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.errors import RequestError
from serve_app.protocols.blocks import Block, Change, narrate
from serve_app.protocols.http import read_body
from serve_app.protocols.openai.replies import error_body
from serve_app.protocols.openai.responses_request import ResponsesBody
from serve_app.protocols.wire import Json
from serve_app.service import Service
from serve_app.types import Delta, Request

_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


async def create_response(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, ResponsesBody)
    request = body.request(service.card(body.model))
    return await narrate(
        http, await service.prepare(request), _Narrator(body, request), body.stream
    )


class _Narrator:
    def __init__(self, body: ResponsesBody, request: Request) -> None:
        self._id, self._numbers = uuid.uuid4().hex, itertools.count()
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

    def error_event(self, error: RequestError) -> Json:
        body = error_body(error)  # the SDK raises on the nested spelling
        return self._event(
            "error", **body, message=error.message, code=error.code, param=error.field
        )

    def events(self, change: Change) -> Iterator[Json]:
        block, kind = change.block, change.kind
        if kind == "begin":
            yield self._event("response.created", response=self.whole)
            yield self._event("response.in_progress", response=self.whole)
            return
        if kind == "end":
            self._finish(change.delta)
            yield self._event(f"response.{self.whole['status']}", response=self.whole)
            return
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        prefix = f"response.{_EVENTS[block.kind]}"
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if kind == "open":
            item = self._item(block, "in_progress")
            yield self._event("response.output_item.added", output_index=block.index, item=item)
            if block.kind != "call":
                yield self._event("response.content_part.added", **place, part=_part(block))
        elif kind == "grow":
            yield self._event(f"{prefix}.delta", **place, **scores, delta=change.text)
        else:
            if block.kind == "call":
                yield self._event(f"{prefix}.done", **place, name=block.name, arguments=block.text)
            else:
                yield self._event(f"{prefix}.done", **place, **scores, text=block.text)
                yield self._event("response.content_part.done", **place, part=_part(block))
            item = self._item(block, "completed")
            self.whole["output"].append(item)
            yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _item_id(self, block: Block) -> str:
        prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}[block.kind]
        return f"{prefix}_{self._id}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        content = [_part(block)] if status == "completed" else []
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        call = {"call_id": f"call_{self._id[:20]}{block.index}", "name": block.name}
        return {**item, "type": "function_call", **call, "arguments": block.text}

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


def _part(block: Block) -> Json:
    part = {"type": _EVENTS[block.kind], "text": block.text}
    return {**part, "annotations": []} if block.kind == "text" else part
