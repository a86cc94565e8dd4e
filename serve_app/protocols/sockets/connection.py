"""A WebSocket that carries one request after another."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from urllib.parse import urlsplit

from starlette.websockets import WebSocket, WebSocketDisconnect

from serve_app.errors import RequestError, TooLargeError
from serve_app.protocols.http import running
from serve_app.protocols.wire import Json

MAX_FRAME_CHARACTERS = 2 << 20
_MAX_WAITING = 256

# Turns a message, or the reason why there is none, into frames. It reports its own errors.
Responder = Callable[[str | RequestError], AsyncGenerator[Json]]


async def converse(socket: WebSocket, origins: Collection[str], respond: Responder) -> None:
    if not _is_welcome(socket, origins):
        await socket.close(1008)
        return
    await socket.accept()
    waiting: asyncio.Queue[str | RequestError] = asyncio.Queue()

    async def answer() -> None:
        while True:
            async with aclosing(respond(await waiting.get())) as frames:
                async for frame in frames:
                    await socket.send_text(json.dumps(frame))

    # Reading goes on during an answer, since that is the only way to see a client leave.
    async with running(answer()) as answering, running(_read(socket, waiting)) as reading:
        done, _ = await asyncio.wait([answering, reading], return_when=asyncio.FIRST_COMPLETED)
        with suppress(WebSocketDisconnect):
            done.pop().result()


async def _read(socket: WebSocket, waiting: asyncio.Queue[str | RequestError]) -> None:
    while (message := await socket.receive())["type"] != "websocket.disconnect":
        text = message.get("text")
        if waiting.qsize() >= _MAX_WAITING:
            await socket.close(1008, f"More than {_MAX_WAITING} messages wait for their answers.")
            return
        if text is None:
            text = RequestError("A frame must be text, not binary.")
        elif len(text) > MAX_FRAME_CHARACTERS:
            text = TooLargeError(f"A frame may have {MAX_FRAME_CHARACTERS} characters at most.")
        waiting.put_nowait(text)


def _is_welcome(socket: WebSocket, origins: Collection[str]) -> bool:
    """Browsers let any page open a WebSocket, and only say where the page came from."""
    origin = socket.headers.get("origin", "").lower()
    listed = {allowed.rstrip("/") for allowed in origins}
    if not origin or origin in listed or "*" in listed:
        return True
    with suppress(ValueError):
        return urlsplit(origin).netloc == socket.headers.get("host", "?").lower()
    return False
