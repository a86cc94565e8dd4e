"""Every HTTP and WebSocket route of the server."""

import time
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from serve_app.accounts.rates import RATE_HEADERS
from serve_app.protocols.admin import add_admin_routes
from serve_app.protocols.anthropic import messages
from serve_app.protocols.anthropic.request import CountBody, MessagesBody
from serve_app.protocols.api.middleware import GateMiddleware, routing_error
from serve_app.protocols.api.openapi import describe_api
from serve_app.protocols.gate import Gate
from serve_app.protocols.http import context_of
from serve_app.protocols.ollama.routes import ROUTES as OLLAMA_ROUTES
from serve_app.protocols.openai import chat, completions, responses, tokens
from serve_app.protocols.openai.responses_request import ResponsesBody
from serve_app.protocols.retrieval import embeddings, rerank
from serve_app.protocols.sockets import exllama, textgen
from serve_app.protocols.sockets.connection import serve_socket
from serve_app.protocols.wire import Json
from serve_app.service import Service
from serve_app.types import ModelCard
from serve_app.web import add_page

Handler = Callable[[Service, Request], Awaitable[Response | Json]]

_POSTS: dict[str, tuple[Handler, Any]] = {
    "/v1/chat/completions": (chat.create_chat_completion, chat.ChatBody),
    "/v1/completions": (completions.create_completion, completions.CompletionBody),
    "/v1/responses": (responses.create_response, ResponsesBody),
    "/v1/messages": (messages.create_message, MessagesBody),
    "/v1/messages/count_tokens": (messages.count_tokens, CountBody),
    "/v1/embeddings": (embeddings.create_embeddings, embeddings.EmbeddingsBody),
    "/v2/embed": (embeddings.cohere_embed, embeddings.CohereEmbedBody),
    "/rerank": (rerank.rerank, rerank.RerankBody),
    "/v1/rerank": (rerank.rerank, rerank.RerankBody),
    "/v2/rerank": (rerank.rerank, rerank.RerankBody),
    "/tokenize": (tokens.tokenize, tokens.TextBody | tokens.ConversationBody),
    "/detokenize": (tokens.detokenize, tokens.TokensBody),
}
_ROUTES = [*(("POST", path, *route) for path, route in _POSTS.items()), *OLLAMA_ROUTES]


def create_api(gate: Gate, check_health: Callable[[], Awaitable[None]] | None = None) -> FastAPI:
    """`check_health` raises UnavailableError if this front end cannot serve."""
    # FastAPI's own documentation pages would load scripts from elsewhere.
    api = FastAPI(title="Tokenray", docs_url=None, redoc_url=None, openapi_url=None)
    config = gate.config
    started = int(time.time())

    def describe(service: Service, card: ModelCard) -> Json:
        fixed = {"object": "model", "created": started, "owned_by": "tokenray"}
        parent = card.base if card.base != card.name else None
        own = {"max_model_len": card.max_context, "parent": parent, "task": card.task}
        vision = "vision_config" in service.spec(card.name).config_json
        return {"id": card.name, **fixed, **own, "vision": vision}

    @api.get("/health")
    async def health() -> Json:
        if check_health:
            await check_health()
        return {"status": "ok"}

    @api.get("/status")
    async def status(request: Request) -> Json:
        return await context_of(request.scope).service.status()

    @api.get("/v1/models")
    async def models(request: Request) -> Json:
        service = context_of(request.scope).service
        listed = [describe(service, card) for card in service.cards.values()]
        return {"object": "list", "data": listed}

    @api.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Json:
        service = context_of(request.scope).service
        return describe(service, service.card(name, task=None))

    @api.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str | None = None) -> Json:
        service = context_of(request.scope).service
        return await service.tokenizers.info(service.card(model, task=None).base)

    @api.get("/openapi.json", include_in_schema=False)
    @cache
    def openapi() -> Json:  # not async, so FastAPI builds it on a thread
        return describe_api(api, {path: body for _, path, _, body in _ROUTES if body}, config)

    add_page(api)
    add_admin_routes(api)
    for method, path, handler, _ in _ROUTES:
        api.add_api_route(path, _endpoint(handler), methods=[method], name=handler.__name__)

    @api.websocket("/api/v1/stream")
    async def textgen_socket(socket: WebSocket, model: str | None = None) -> None:
        await serve_socket(socket, gate, partial(textgen.respond, model, config.echo_plain_prompts))

    @api.websocket("/{_:path}")
    async def exllama_socket(socket: WebSocket, model: str | None = None) -> None:
        await serve_socket(socket, gate, partial(exllama.respond, model))

    api.add_exception_handler(HTTPException, routing_error)
    api.add_middleware(GateMiddleware, gate)
    if config.allowed_origins:  # outermost: a preflight has no key, and a refusal must be readable
        api.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID", *RATE_HEADERS],
        )
    return api


def _endpoint(handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        result = await handler(context_of(request.scope).service, request)
        return result if isinstance(result, Response) else JSONResponse(result)

    return endpoint
