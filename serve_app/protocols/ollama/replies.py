"""Answers as lines of JSON, or as one object."""

import json
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from datetime import UTC, datetime

from pydantic_core import from_json
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from serve_app.protocols.error_shapes import ollama_error
from serve_app.protocols.http import EventStream, while_connected
from serve_app.protocols.ollama.schema import AnswerBody
from serve_app.protocols.wire import Json
from serve_app.service import Generation, Service
from serve_app.types import CallDelta, Delta, RequestRecord, ScoredToken

NDJSON = "application/x-ndjson"

Shape = Callable[[Delta], Json]  # a route's own fields, for a part of an answer or all of it


def line(data: Json) -> str:
    # ASCII, since some clients split lines at U+2028 and U+0085 too.
    return json.dumps(data, separators=(",", ":")) + "\n"


def line_stream(lines: AsyncGenerator[str], on_silence: Callable[[], str]) -> Response:
    """`on_silence` must give a real line: clients parse even an empty one as JSON."""
    response = EventStream(lines, lambda error: line(ollama_error(error)), on_silence)
    response.headers["Content-Type"] = NDJSON
    return response


def nanoseconds_since(start: float, end: float | None = None) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(((end or time.monotonic()) - start) * 1e9))


def tool_calls(calls: Sequence[CallDelta]) -> Iterator[Json]:
    for call in calls:
        try:
            arguments = from_json(call.arguments, allow_inf_nan=False)
        except ValueError:  # `num_predict` cut it short, and half a call must not be run
            continue
        function = {"index": call.index, "name": call.name, "arguments": arguments}
        yield {"id": f"call_{uuid.uuid4().hex[:24]}", "function": function}


class Reply:
    """The reply to one chat or generate request."""

    def __init__(self, http: HttpRequest, body: AnswerBody, shape: Shape) -> None:
        self._http = http
        self._body = body
        self._shape = shape
        self._model = body.model or body.name  # as the client spelt it

    async def load_or_unload(self, service: Service) -> Response:
        """What a request with nothing to answer does."""
        name = self._body.card(service, task=None).name
        self._model = self._model or name
        change = service.sleep if self._body.unloads else service.wake
        await while_connected(self._http, change(name))
        reason = "unload" if self._body.unloads else "load"
        return JSONResponse(self._part(Delta()) | {"done": True, "done_reason": reason})

    async def answer(self, generation: Generation) -> Response:
        self._model = self._model or generation.request.model
        if self._body.stream:
            return line_stream(self._lines(generation), lambda: line(self._part(Delta())))
        return JSONResponse(await while_connected(self._http, self._whole(generation)))

    async def _whole(self, generation: Generation) -> Json:
        whole = Delta()
        async with aclosing(generation.deltas()) as deltas:
            async for delta in deltas:
                whole.extend(delta)
        return self._part(whole) | _ending(whole, generation.record)

    async def _lines(self, generation: Generation) -> AsyncGenerator[str]:
        """Calls wait for the end, as their arguments are objects. The last line has no text."""
        held = Delta()
        async with aclosing(generation.deltas()) as deltas:
            async for delta in deltas:
                for call in delta.calls:
                    held.add_call(call)
                delta.calls = held.calls if delta.finish_reason else []
                if delta.has_content:
                    yield line(self._part(delta))
        yield line(self._part(Delta()) | _ending(delta, generation.record))

    def _part(self, delta: Delta) -> Json:
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        part = {"model": self._model, "created_at": now, **self._shape(delta), "done": False}
        if delta.tokens:
            part["logprobs"] = [_logprob(token) for token in delta.tokens]
        return part


def _ending(last: Delta, record: RequestRecord) -> Json:
    first_token_at = record.first_token_at or time.monotonic()
    return {
        "done": True,
        "done_reason": "length" if last.finish_reason == "length" else "stop",
        "total_duration": nanoseconds_since(record.arrived_at),
        "load_duration": 0,  # a job waits for a replica as it waits for its turn
        "prompt_eval_count": record.prompt_tokens,
        "prompt_eval_duration": nanoseconds_since(record.arrived_at, first_token_at),
        "eval_count": record.completion_tokens,
        "eval_duration": nanoseconds_since(first_token_at),
    }


def _logprob(token: ScoredToken) -> Json:
    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    likeliest = [entry(*alternative) for alternative in token.likeliest]
    return entry(token.piece, token.logprob) | ({"top_logprobs": likeliest} if likeliest else {})
