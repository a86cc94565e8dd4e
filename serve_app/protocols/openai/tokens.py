"""POST /tokenize and /detokenize, as vLLM has them. They wake no model."""

import asyncio

from pydantic import Field
from starlette.requests import Request as HttpRequest

from serve_app.protocols.http import context_of, read_body
from serve_app.protocols.openai.conversation import Conversation
from serve_app.protocols.wire import Items, Json, Wire, validate
from serve_app.service import Service, check_ids
from serve_app.types import Text


class _Named(Wire, extra="allow"):
    """Either body of /tokenize, before it is known which."""

    model: str | None = None


class TextBody(Wire):
    """A text to tokenize."""

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class ConversationBody(Conversation):
    """A chat to tokenize."""

    model: str | None = None


class TokensBody(Wire):
    """Token ids to decode."""

    model: str | None = None
    tokens: Items[int] = Field(max_length=1 << 18)


async def tokenize(service: Service, http: HttpRequest) -> Json:
    body = await read_body(http, _Named)
    rest = body.model_extra or {}
    card = service.card(body.model, "generate" if "messages" in rest else None)
    limits = context_of(http.scope).limits
    if "messages" in rest:
        chat = validate(ConversationBody, rest, limits).chat()
        tokens = (await service.tokenizers.encode(card.base, chat, None)).tokens
    else:
        text = validate(TextBody, rest, limits)
        tokens = await service.tokenizers.tokenize(
            card.base, Text(text.prompt, text.add_special_tokens)
        )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": card.max_context}


async def detokenize(service: Service, http: HttpRequest) -> Json:
    body = await read_body(http, TokensBody)
    card = service.card(body.model, task=None)
    check_ids(body.tokens, card, "tokens")
    vocabulary = await service.tokenizers.vocabulary(card.base)
    return {"prompt": await asyncio.to_thread(vocabulary.decode, body.tokens)}
