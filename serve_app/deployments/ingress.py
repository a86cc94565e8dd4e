"""The ingress deployment."""

import gc
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import FastAPI
from ray.serve.config import HTTPOptions
from ray.serve.grpc_util import RayServegRPCContext
from ray.serve.handle import DeploymentHandle

from serve_app.accounts import Accounts
from serve_app.config import Config
from serve_app.deployments.follower import Follower
from serve_app.deployments.forwarded import ForwardedByProxy
from serve_app.deployments.ledger import RemoteLedger
from serve_app.deployments.metrics import collect, count_request
from serve_app.deployments.ray_internals import look_up_proxies_late, serve_details
from serve_app.deployments.tokenizer import TokenizerHandles, TokenizerHealth
from serve_app.keys import exposure_warning, is_loopback
from serve_app.protocols.api import create_api
from serve_app.protocols.gate import Gate
from serve_app.protocols.jina import endpoints
from serve_app.protocols.jina.wire import Frame

_OBJECTS_A_COLLECTION = 10_000  # with Python's 700, each request would set off several


class Ingress:
    """A replica that clients talk to: the protocols and the service, wired to Ray's handles."""

    async def __init__(  # type: ignore[misc]
        self, config: Config, manager: DeploymentHandle[Any], *tokenizers: DeploymentHandle[Any]
    ) -> None:
        http_host, has_grpc = _addresses()
        self._follower = Follower(manager, TokenizerHandles(*tokenizers), is_loopback(http_host))
        self._health = TokenizerHealth(tokenizers[0])
        self._accounts = Accounts(RemoteLedger(manager), collect)
        self._gate = Gate(self._follower.service, config, count_request, self._accounts)
        # gRPC listens on every interface, whatever the host.
        if warning := exposure_warning("0.0.0.0" if has_grpc else http_host, config):
            logging.getLogger("ray.serve").warning(warning)
        await self._follower.start()
        self._accounts.start(has_keys=config.needs_keys)

    async def __del__(self) -> None:
        await self.flush_usage()

    async def flush_usage(self) -> None:
        """The launcher calls this too, since it stops Ray without running destructors."""
        await self._accounts.flush()

    def __serve_build_asgi_app__(self) -> FastAPI:
        api = create_api(self._gate, self._health.check)
        api.add_middleware(ForwardedByProxy)
        look_up_proxies_late()
        gc.set_threshold(_OBJECTS_A_COLLECTION)
        gc.freeze()  # or each collection would walk all of Ray's modules, while streams wait
        return api

    # Ray's gRPC proxy calls the method that is named as the RPC.

    async def stream_doc(
        self, request: Frame, grpc_context: RayServegRPCContext
    ) -> AsyncGenerator[Frame]:
        # Ray's proxy has put the request's id in the metadata that the client will get.
        metadata = dict([*grpc_context.invocation_metadata(), *grpc_context.trailing_metadata()])
        async with aclosing(endpoints.stream_doc(self._gate, request, metadata)) as frames:
            async for frame in frames:
                yield frame

    async def dry_run(self, request: Frame) -> Frame:
        return Frame()  # an empty status is a success


def _addresses() -> tuple[str, bool]:
    """HTTP's host, and whether gRPC is on. Under Ray's commands, we see them no sooner."""
    details = serve_details()
    http = details.get("http_options") or {}
    grpc = details.get("grpc_options") or {}
    return http.get("host") or HTTPOptions().host or "", bool(grpc.get("grpc_servicer_functions"))
