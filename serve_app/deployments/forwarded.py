"""The ingress's side of an HTTP request from the proxy. `forwarding.py` is the other side."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.deployments import bundling, ray_internals
from serve_app.deployments.forwarding import ADDRESS_KEY, BODY_KEY, EARLIER_KEY, is_last
from serve_app.routing.bundles import Address, Numbered


class ForwardedByProxy:
    """ASGI middleware that uses what our code in the proxy has put in the scope, if it has."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if BODY_KEY in scope:
            ray_internals.stop_fetching(receive)
            receive = _receiving(scope.pop(BODY_KEY))
        if ADDRESS_KEY not in scope:
            return await self._app(scope, receive, send)
        await self._respond_in_bundles(scope, receive, send, scope.pop(ADDRESS_KEY))

    async def _respond_in_bundles(
        self, scope: Scope, receive: Receive, send: Send, address: Address
    ) -> None:
        direct: asyncio.Queue[list[Numbered]] = asyncio.Queue()
        outbox = bundling.outbox_to(address, direct.put_nowait)

        async def send_direct_messages() -> None:
            while True:
                *earlier, (number, message) = await direct.get()
                await send({**message, EARLIER_KEY: (number, earlier)})
                if is_last(message):
                    return

        async def send_or_bundle(message: Message) -> None:
            # Ray's proxy has to see the start and the end. The first words go with the start.
            outbox.send(message, directly=outbox.count < 2 or is_last(message))
            if is_last(message):
                await sending

        sending = asyncio.create_task(send_direct_messages())
        try:
            await self._app(scope, receive, send_or_bundle)
        finally:
            sending.cancel()


def _receiving(body: bytes) -> Receive:
    """It tells of no disconnect: when the client leaves, Ray cancels the request."""
    messages: asyncio.Queue[Message] = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})
    return messages.get
