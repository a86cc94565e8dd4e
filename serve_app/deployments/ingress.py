"""The ingress deployment."""

import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import FastAPI
from ray.serve.config import HTTPOptions
from ray.serve.grpc_util import RayServegRPCContext
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.config import Config
from serve_app.deployments.metrics import IngressMetrics
from serve_app.deployments.pool import ReplicaPool
from serve_app.deployments.ray_internals import serve_details
from serve_app.deployments.tokenizer import RemoteTokenizers
from serve_app.keys import exposure_warning
from serve_app.protocols.api import create_api
from serve_app.protocols.gate import Gate
from serve_app.protocols.jina import endpoints
from serve_app.protocols.jina.wire import Frame
from serve_app.service import Service


class Ingress:
    """A replica that clients talk to: the protocols and the service, wired to Ray's handles."""

    def __init__(
        self,
        config: Config,
        specs: Sequence[ModelSpec],
        models: Sequence[DeploymentHandle[Any]],
        tokenizer: DeploymentHandle[Any],
    ) -> None:
        self._metrics = IngressMetrics()
        pools = [ReplicaPool(spec, handle) for spec, handle in zip(specs, models, strict=True)]
        self._config = config
        self._service = Service(pools, RemoteTokenizers(tokenizer, config.limits))
        self._grpc = Gate(self._service, config, self._metrics.finished)
        if not config.needs_keys:
            _warn_if_exposed(config)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_api(self._service, self._config, self._metrics.finished)

    # Ray's gRPC proxy calls the method that is named as the RPC.

    async def stream_doc(
        self, request: Frame, grpc_context: RayServegRPCContext
    ) -> AsyncGenerator[Frame]:
        # Ray's proxy has put the request's id in the metadata that the client will get.
        metadata = dict([*grpc_context.invocation_metadata(), *grpc_context.trailing_metadata()])
        async with aclosing(endpoints.stream_doc(self._grpc, request, metadata)) as frames:
            async for frame in frames:
                yield frame

    async def dry_run(self, request: Frame) -> Frame:
        return Frame()  # an empty status is a success


def _warn_if_exposed(config: Config) -> None:
    """Under Ray's own commands, no code of ours sees the addresses any sooner."""
    details = serve_details()
    http = details.get("http_options") or {}
    grpc = details.get("grpc_options") or {}
    host = http.get("host") or HTTPOptions().host or ""
    if grpc.get("grpc_servicer_functions"):
        host = "0.0.0.0"  # gRPC listens on every interface, whatever the host
    if warning := exposure_warning(host, config):
        logging.getLogger("ray.serve").warning(warning)
