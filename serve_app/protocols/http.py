"""What every HTTP protocol needs: JSON bodies, server-sent events, and noticing a client leave."""

import asyncio
import codecs
import gc
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve_app.config import Limits
from serve_app.errors import RequestError, TooLargeError
from serve_app.protocols.gate import CLIENT_LEFT, RequestContext
from serve_app.protocols.limits import check_counts, check_depth, parse_aside
from serve_app.protocols.wire import Schema, validate

Result = TypeVar("Result")

CONTEXT_KEY = "tokenray.context"  # in an ASGI scope
KEEP_ALIVE_S = 10.0
# ASCII, since some clients split lines at U+2028 and U+0085 too.
_encode_json = json.JSONEncoder(separators=(",", ":")).encode


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope[CONTEXT_KEY]
    return context


def route_of(scope: Scope) -> str:
    """The path, without the application's route prefix."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "")) or "/"


async def read_body(request: Request, schema: type[Schema]) -> Schema:
    """Parse a JSON body whatever its Content-Type says: `curl -d` calls it a form."""
    raw = bytearray()
    limits = context_of(request.scope).limits
    too_large = f"The request body is larger than {limits.body_bytes} bytes."
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise TooLargeError(too_large)
    async for part in request.stream():
        raw += part
        if len(raw) > limits.body_bytes:
            raise TooLargeError(too_large)
    return await parse_aside(len(raw), _parse, raw, schema, limits)


def _parse(raw: bytearray, schema: type[Schema], limits: Limits) -> Schema:
    check_counts(raw, limits)
    gc.disable()  # the parser holds the GIL, and collections would make that five times as long
    try:
        data = from_json(raw.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    finally:
        gc.enable()
    if not isinstance(data, dict):
        raise RequestError("The request body must be a JSON object.")
    check_depth(data, limits)
    return validate(schema, data, limits)


def event(data: Any, name: str | None = None) -> str:
    line = f"data: {_encode_json(data)}\n\n"
    return f"event: {name}\n{line}" if name else line


async def while_connected(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Await `work`, but cancel it if the client leaves. The body must have been read."""
    async with running(work) as task, running(_disconnect(request.receive)) as left:
        await asyncio.wait([task, left], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@asynccontextmanager
async def running(work: Coroutine[Any, Any, Result]) -> AsyncIterator[asyncio.Task[Result]]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        if task.cancel():
            await asyncio.wait([task])


class EventStream(Response):
    """A response of server-sent events.

    Headers wait for the first event, so that an early failure is still a plain HTTP error.
    """

    def __init__(
        self,
        events: AsyncGenerator[str],
        on_error: Callable[[RequestError], str],
        on_silence: Callable[[], str] = lambda: ": keep-alive\n\n",
    ) -> None:
        self.status_code = 200
        self.background = None
        self.media_type = "text/event-stream"
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._events = events
        self._on_error = on_error
        self._on_silence = on_silence
        self._started = False
        self._written_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        async with running(self._keep_alive(send)):
            try:
                await while_connected(Request(scope, receive), self._pump(send, context))
            except ClientDisconnect:
                if not self._started:
                    raise
                context.end(CLIENT_LEFT)
        await send({"type": "http.response.body"})

    async def _pump(self, send: Send, context: RequestContext) -> None:
        try:
            async with aclosing(self._events):
                async for text in self._events:
                    await self._write(send, text)
        except Exception as error:
            if not self._started:
                raise
            await self._write(send, self._on_error(context.fail(error)))

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._written_at + KEEP_ALIVE_S - time.monotonic())
            if time.monotonic() >= self._written_at + KEEP_ALIVE_S:
                await self._write(send, self._on_silence())

    async def _write(self, send: Send, text: str) -> None:
        self._written_at = time.monotonic()
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
