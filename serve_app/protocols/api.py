"""Every HTTP and WebSocket route of the server."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from serve_app.config import Config
from serve_app.errors import RequestError, for_client
from serve_app.protocols.anthropic import messages
from serve_app.protocols.openai import chat, completions, replies, responses, tokens
from serve_app.protocols.sockets import exllama, textgen
from serve_app.protocols.sockets.connection import converse
from serve_app.protocols.wire import Json
from serve_app.service import Service
from serve_app.types import ModelCard
from serve_app.web import add_page

Handler = Callable[[Service, Request], Awaitable[Response | Json]]

_POSTS: dict[str, Handler] = {
    "/v1/chat/completions": chat.create_chat_completion,
    "/v1/completions": completions.create_completion,
    "/v1/responses": responses.create_response,
    "/v1/messages": messages.create_message,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def create_api(service: Service, config: Config) -> FastAPI:
    # FastAPI's own documentation pages would load scripts from elsewhere.
    api = FastAPI(title="Tokenray", docs_url=None, redoc_url=None, openapi_url=None)
    started = int(time.time())

    def describe(card: ModelCard) -> Json:
        fixed = {"object": "model", "created": started, "owned_by": "tokenray"}
        parent = card.base if card.base != card.name else None
        return {"id": card.name, **fixed, "max_model_len": card.max_context, "parent": parent}

    @api.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @api.get("/status")
    async def status() -> Json:
        return await service.status()

    @api.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [describe(card) for card in service.cards.values()]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return describe(service.card(name))

    @api.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Json:
        return await service.tokenizers.info(service.card(model).base)

    add_page(api)
    for path, handler in _POSTS.items():
        api.post(path)(_endpoint(service, handler))

    @api.websocket("/api/v1/stream")
    async def textgen_socket(socket: WebSocket, model: str | None = None) -> None:
        respond = partial(textgen.respond, service, model, config.echo_plain_prompts)
        await converse(socket, config.allowed_origins, respond)

    @api.websocket("/{_:path}")
    async def exllama_socket(socket: WebSocket, model: str | None = None) -> None:
        await converse(socket, config.allowed_origins, partial(exllama.respond, service, model))

    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _error_response)
    return api


def _endpoint(service: Service, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        result = await handler(service, request)
        return result if isinstance(result, Response) else JSONResponse(result)

    return endpoint


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    if isinstance(error, HTTPException):
        problem = RequestError(f"{error.detail}: {request.method} {request.url.path}")
        problem.status, headers = error.status_code, error.headers
    else:
        problem = for_client(error)
        headers = (
            {"Retry-After": str(problem.retry_after_s)} if problem.status in (429, 503) else None
        )
    is_anthropic = request.url.path.startswith("/v1/messages")
    body = messages.error_body(problem) if is_anthropic else replies.error_body(problem)
    return JSONResponse(body, problem.status, headers)
