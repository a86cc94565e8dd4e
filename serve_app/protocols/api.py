"""Every route of the server."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from serve_app.errors import GenerationError, RequestError
from serve_app.protocols.openai.chat import create_chat_completion
from serve_app.protocols.openai.completions import create_completion
from serve_app.protocols.openai.replies import error_body
from serve_app.service import Service
from serve_app.types import ModelCard


def create_api(service: Service) -> FastAPI:
    # FastAPI's own documentation pages would load scripts from elsewhere.
    api = FastAPI(title="Tokenray", docs_url=None, redoc_url=None, openapi_url=None)
    started = int(time.time())

    def describe(card: ModelCard) -> dict[str, Any]:
        fixed = {"object": "model", "created": started, "owned_by": "tokenray"}
        parent = card.base if card.base != card.name else None
        return {"id": card.name, **fixed, "max_model_len": card.max_context, "parent": parent}

    @api.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @api.get("/status")
    async def status() -> dict[str, Any]:
        return await service.status()

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [describe(card) for card in service.cards.values()]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return describe(service.card(name))

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await create_chat_completion(service, request)

    @api.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await create_completion(service, request)

    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _error_response)
    return api


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    if isinstance(error, HTTPException):
        problem = RequestError(f"{error.detail}: {request.method} {request.url.path}")
        return JSONResponse(error_body(problem), error.status_code, error.headers)
    if not isinstance(error, RequestError):
        error = GenerationError("The server failed on this request; its log has the details.")
    retry = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JSONResponse(error_body(error), error.status, retry)
