"""Takes each HTTP request through the gate, and gives errors their API's shape."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.errors import RequestError
from serve_app.protocols.error_shapes import shaped_error
from serve_app.protocols.gate import CLIENT_LEFT, Gate, keys_in, new_id
from serve_app.protocols.http import CONTEXT_KEY, route_of


class GateMiddleware:
    """ASGI middleware that checks the key of each HTTP request, and records its end.

    A route needs a key unless it is named here. WebSockets use the gate for each message.
    """

    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app = app
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        route = route_of(scope)
        status = 0  # until the response starts
        is_open = scope["method"] in ("GET", "HEAD") and (
            route in ("/", "/health") or route.startswith("/static/")
        )
        # Ray's proxy gives each request that has none an id, and puts it on the response too.
        given_id = headers.get("x-request-id")

        async def watched_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *context.rate_headers()]
                if given_id is None:
                    MutableHeaders(scope=message)["x-request-id"] = context.record.id
            elif not message.get("more_body"):
                context.end(status)
            await send(message)

        method_and_route = f"{scope['method']} {route}"
        with self._gate.request(given_id or new_id(), method_and_route, headers) as context:
            scope[CONTEXT_KEY] = context
            context.quiet = is_open or route in ("/status", "/metrics")
            try:
                if not is_open:
                    context.admit(keys_in(headers))
                await self._app(scope, receive, watched_send)
            except ClientDisconnect:
                await Response(status_code=CLIENT_LEFT)(scope, receive, watched_send)
            except Exception as error:
                problem = context.fail(error)
                if not status:
                    await shaped_error(route, problem)(scope, receive, watched_send)


async def routing_error(request: HTTPConnection, error: Exception) -> Response:
    assert isinstance(request, Request) and isinstance(error, HTTPException)
    problem = RequestError(f"{error.detail}: {request.method} {request.url.path}")
    problem.status = error.status_code
    response = shaped_error(route_of(request.scope), problem)
    response.headers.update(error.headers or {})
    return response
