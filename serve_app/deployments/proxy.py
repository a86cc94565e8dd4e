"""Runs in Ray's HTTP proxy, the only process that has a client's connection.

The Serve config names `middlewares` in RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH.
"""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.config import Limits, parse_config
from serve_app.deployments import ray_internals
from serve_app.deployments.forwarding import ForwardToIngress
from serve_app.errors import SetupError

_POLL_S = 1.0
_CONTROLLER_S = 5.0


def middlewares() -> list[Middleware]:
    return [Middleware(ForwardToIngress), Middleware(DropSlowReaders)]  # the innermost is first


class DropSlowReaders:
    """ASGI middleware that cuts a connection which has been behind for `slow_reader_s`.

    Ray never slows an answer for its reader, so what is not read would pile up.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._behind_s: dict[asyncio.Transport, float] = {}
        self._watch_task: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if transport := ray_internals.transport_of(send):
            self._behind_s.setdefault(transport, 0)
            if self._watch_task is None:
                self._watch_task = asyncio.create_task(self._watch())
        await self._app(scope, receive, send)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            for transport, seconds in list(self._behind_s.items()):
                # Bytes wait here only once the system's own buffers are full.
                if transport.get_write_buffer_size():
                    self._behind_s[transport] = seconds + _POLL_S
                elif transport.is_closing():
                    del self._behind_s[transport]
                else:
                    self._behind_s[transport] = 0
            if any(self._behind_s.values()):
                limits = await _deployed_limits()
                self._drop(limits.slow_reader_s)

    def _drop(self, limit_s: float) -> None:
        overdue = [transport for transport, seconds in self._behind_s.items() if seconds > limit_s]
        for transport in overdue:
            del self._behind_s[transport]
            logging.getLogger("ray.serve").warning("Dropped a client that fell behind its answer")
            transport.abort()


async def _deployed_limits() -> Limits:
    """The proxy outlives configs, so it asks for the present one."""
    applications: Any = {}
    with suppress(RayError, TimeoutError):
        applications = (await ray_internals.serve_details_within(_CONTROLLER_S))["applications"]
    for application in applications.values():
        with suppress(SetupError):  # another's application
            deployed: Any = application.get("deployed_app_config") or {}
            return parse_config(deployed.get("args")).limits
    return Limits()
