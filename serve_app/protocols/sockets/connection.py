"""A WebSocket that carries one request after another."""

import asyncio
import itertools
import json
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from urllib.parse import urlsplit

from starlette.websockets import WebSocket, WebSocketDisconnect

from serve_app.errors import RequestError, TooLargeError
from serve_app.protocols.error_shapes import error_response, openai_error
from serve_app.protocols.gate import Gate, RequestContext, keys_in, new_id
from serve_app.protocols.http import route_of, running
from serve_app.protocols.wire import Json

_MAX_WAITING = 256
_BEARER = "bearer"  # a subprotocol, which the key follows: browsers can set no other header

# Turns a message, or the reason why there is none, into frames. It reports its own errors.
Responder = Callable[[RequestContext, str | RequestError], AsyncGenerator[Json]]


class ForbiddenError(RequestError):
    """The page that opens the WebSocket is from an origin that is not allowed."""

    status = 403


async def serve_socket(socket: WebSocket, gate: Gate, respond: Responder) -> None:
    route = f"WS {route_of(socket.scope)}"
    keys = _offered_keys(socket)
    with gate.request(socket.headers.get("x-request-id", "")[:128] or new_id(), route) as opening:
        if not await _open(socket, opening, keys, gate.config.allowed_origins):
            return
    waiting: asyncio.Queue[str | RequestError] = asyncio.Queue()

    async def answer() -> None:
        for number in itertools.count(1):
            message = await waiting.get()
            with gate.request(f"{opening.record.id}.{number}", route, socket.headers) as context:
                try:
                    context.admit(keys)  # it may have been withdrawn since the last message
                except RequestError as error:
                    message = error
                async with aclosing(respond(context, message)) as frames:
                    async for frame in frames:
                        await socket.send_text(json.dumps(frame))
                context.end()

    # Reading goes on during an answer, since that is the only way to see a client leave.
    read = _read(socket, waiting, gate.config.limits.frame_characters)
    async with running(answer()) as answering, running(read) as reading:
        done, _ = await asyncio.wait([answering, reading], return_when=asyncio.FIRST_COMPLETED)
        with suppress(WebSocketDisconnect):
            done.pop().result()


async def _open(
    socket: WebSocket, context: RequestContext, keys: list[str], origins: Collection[str]
) -> bool:
    header = (b"x-request-id", context.record.id.encode())
    try:
        if not _is_welcome(socket, origins):
            raise ForbiddenError("The page's origin is not in this server's allowed_origins.")
        context.identify(keys)
    except RequestError as error:
        refusal = error_response(context.fail(error), openai_error(error))
        refusal.raw_headers.append(header)
        await socket.send_denial_response(refusal)
        return False
    await socket.accept(_BEARER if _BEARER in socket.scope["subprotocols"] else None, [header])
    context.quiet = True
    context.end()
    return True


def _offered_keys(socket: WebSocket) -> list[str]:
    """Many clients of these protocols take nothing but an address, so the key may be in that."""
    protocols = socket.scope["subprotocols"]
    after_bearer = protocols[protocols.index(_BEARER) + 1 :] if _BEARER in protocols else []
    in_address = socket.query_params.get("api_key", "").replace(" ", "+")  # pasted unescaped
    return [*keys_in(socket.headers), *after_bearer[:1], in_address]


async def _read(socket: WebSocket, waiting: asyncio.Queue[str | RequestError], most: int) -> None:
    while (message := await socket.receive())["type"] != "websocket.disconnect":
        text = message.get("text")
        if waiting.qsize() >= _MAX_WAITING:
            await socket.close(1008, f"More than {_MAX_WAITING} messages wait for their answers.")
            return
        if text is None:
            text = RequestError("A frame must be text, not binary.")
        elif len(text) > most:
            text = TooLargeError(f"A frame may have {most} characters at most.")
        waiting.put_nowait(text)


def _is_welcome(socket: WebSocket, origins: Collection[str]) -> bool:
    """Browsers let any page open a WebSocket, and only say where the page came from."""
    origin = socket.headers.get("origin", "").lower()
    if not origin or origin in origins or "*" in origins:
        return True
    with suppress(ValueError):
        return urlsplit(origin).netloc == socket.headers.get("host", "?").lower()
    return False
