"""The proxy's side of an HTTP request to the ingress. `forwarded.py` is the other side."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.deployments import bundling, ray_internals
from serve_app.errors import OverloadedError, RequestError, UnavailableError
from serve_app.protocols.error_shapes import shaped_error
from serve_app.routing.bundles import Inbox

INGRESS = "ingress"  # its deployment's name
ADDRESS_KEY = "tokenray.address"  # in an ASGI scope: where bundles reach the response
BODY_KEY = "tokenray.body"  # in an ASGI scope: the whole body, if the proxy has read it
EARLIER_KEY = "tokenray.earlier"  # in an ASGI message: its number, and the messages due before it

_SMALL_BODY_BYTES = 64 << 10
_HEALTH_S = 3.0
# With it, Ray would not tell the ingress that the client has left.
_KEEP_WORKING_HEADER = b"x-request-disconnect-disabled"

# What Ray's own answers mean. They are plain text, which no client of ours can read.
_FAILURES = {
    408: "The request took longer than the server's request_timeout_s.",
    499: "The server's ingress does not answer.",  # the call to it was cancelled
    500: "The server's ingress was lost; try again.",
    503: "The server is stopping, or has no ingress.",
}

# A request costs Ray's path milliseconds, even if its client has left. So a burst waits here,
# where leaving is free. Each request holds one of the turns until its answer starts, or this long.
_TURNS = 32
_TURN_S = 0.1
_MAX_WAITING = 4096


class ForwardToIngress:
    """ASGI middleware for the ingress's HTTP requests. Those of other applications pass by."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turns = asyncio.Semaphore(_TURNS)
        self._waiting = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = ray_internals.route_within(self._app, INGRESS, scope)
        if scope["type"] != "http" or route is None:
            return await self._app(scope, receive, send)
        scope["headers"] = [pair for pair in scope["headers"] if pair[0] != _KEEP_WORKING_HEADER]
        receive = await _read_small_body(scope, receive)
        try:
            if route == "/health":
                await self._check_health(scope, receive, send)
            else:
                await self._forward_in_turn(scope, receive, send)
        except RequestError as problem:
            await shaped_error(route, problem)(scope, receive, send)

    async def _check_health(self, scope: Scope, receive: Receive, send: Send) -> None:
        """With no ingress, Ray would hold the request until there is one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEALTH_S) as deadline:
                await self._forward(scope, receive, send, lambda: deadline.reschedule(None))
        if deadline.expired():
            raise UnavailableError(_FAILURES[499])

    async def _forward_in_turn(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._waiting >= _MAX_WAITING:
            raise OverloadedError("The server has too many new requests; try again shortly.")
        self._waiting += 1
        try:
            await self._turns.acquire()
        finally:
            self._waiting -= 1
        has_turn = True

        def end_turn() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                timer.cancel()
                self._turns.release()

        timer = asyncio.get_running_loop().call_later(_TURN_S, end_turn)
        try:
            await asyncio.sleep(0)  # the loop then reads the end of a connection that has closed
            transport = ray_internals.transport_of(send)
            if not (transport and transport.is_closing()):
                await self._forward(scope, receive, send, end_turn)
        finally:
            end_turn()

    async def _forward(
        self, scope: Scope, receive: Receive, send: Send, on_start: Callable[[], None]
    ) -> None:
        with closing(_Response(send, on_start)) as response:
            scope[ADDRESS_KEY] = bundling.address_of(response.inbox)
            await self._app(scope, receive, response.on_direct_message)
        if not response.has_started:  # for an ingress that has died, Ray writes nothing at all
            raise UnavailableError(_FAILURES[response.failure or 500])


class _Response:
    """Writes a response's messages in order, whether they come directly or in bundles."""

    def __init__(self, send: Send, on_start: Callable[[], None]) -> None:
        self._send = send
        self._on_start = on_start
        self._messages: asyncio.Queue[Message] = asyncio.Queue()
        self._writing: asyncio.Task[None] | None = None
        self.inbox = Inbox(self._messages.put_nowait)
        self.has_started = False
        self.failure: int | None = None  # the status, if Ray has answered in the ingress's place

    async def on_direct_message(self, message: Message) -> None:
        if EARLIER_KEY not in message:
            self.failure = self.failure or _rays_failure(message)
            if not self.failure:
                self._start()
                await self._send(message)
            return
        number, earlier = message.pop(EARLIER_KEY)
        self.inbox.receive([*earlier, (number, message)])
        if self._writing is None:
            self._start()
            self._writing = asyncio.create_task(self._write())
        if is_last(message):
            await self._writing

    def close(self) -> None:
        self.inbox.close()
        if self._writing:
            self._writing.cancel()

    def _start(self) -> None:
        self.has_started = True
        self._on_start()

    async def _write(self) -> None:
        while True:
            message = await self._messages.get()
            await self._send(message)
            if is_last(message):
                return


def is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def _rays_failure(message: Message) -> int | None:
    status = message.get("status")
    if status in _FAILURES and not any(b"json" in value for _, value in message["headers"]):
        return int(status)
    return None


async def _read_small_body(scope: Scope, receive: Receive) -> Receive:
    """Put it in the scope, which travels with the request, so that the ingress need not ask."""
    headers = dict(scope["headers"])
    size = int(headers.get(b"content-length", 0))
    if size > _SMALL_BODY_BYTES or b"transfer-encoding" in headers:
        return receive
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    if messages[-1]["type"] == "http.request":  # and not a disconnect
        scope[BODY_KEY] = b"".join(message.get("body", b"") for message in messages)

    async def replay() -> Message:  # for an ingress of an earlier release
        return messages.pop(0) if messages else await receive()

    return replay
