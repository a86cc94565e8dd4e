"""POST /api/embed, and the older /api/embeddings."""

from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field
from pydantic_core import to_json
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.protocols.http import context_of, read_body, while_connected
from serve_app.protocols.limits import AtMost
from serve_app.protocols.ollama.replies import nanoseconds_since
from serve_app.protocols.ollama.schema import ModelBody
from serve_app.protocols.retrieval import shared
from serve_app.protocols.wire import Count, Items, Json, OrText
from serve_app.service import Service
from serve_app.types import Inputs, ModelCard
from serve_app.vectors import normalized


class EmbedBody(ModelBody):
    """Texts to embed. With none, it loads the model."""

    input: Annotated[
        Items[str],
        BeforeValidator(AtMost("inputs")),
        BeforeValidator(OrText(lambda text: [text] if text else [])),
    ] = Field([])
    truncate: bool = True
    dimensions: Count = 0


class EmbedOneBody(ModelBody):
    """One text to embed."""

    prompt: str = ""


async def embed(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, EmbedBody)
    card = body.card(service, "embed")
    inputs = Inputs(body.input, "input[{}]", truncate=body.truncate)
    # On this route Ollama's vectors have a length of 1, whatever the model.
    vectors = normalized(await _vectors(service, http, card, inputs, body.dimensions))
    record = context_of(http.scope).record
    rest = {
        "model": body.model or body.name or card.name,
        "total_duration": nanoseconds_since(record.arrived_at),
        "load_duration": 0,
        "prompt_eval_count": record.prompt_tokens,
    }

    def write() -> bytes:
        rows = b",".join(shared.vector_json(vector, "float") for vector in vectors)
        return b'{"embeddings":[%s],%s' % (rows, to_json(rest).removeprefix(b"{"))

    return await shared.vectors_response(vectors, write)


async def embed_one(service: Service, http: HttpRequest) -> Json:
    body = await read_body(http, EmbedOneBody)
    inputs = Inputs([body.prompt] if body.prompt else [], "prompt", truncate=True)
    vectors = await _vectors(service, http, body.card(service, "embed"), inputs)
    return {"embedding": vectors.ravel().tolist()}


async def _vectors(
    service: Service, http: HttpRequest, card: ModelCard, inputs: Inputs, dimensions: int = 0
) -> shared.Vectors:
    if inputs.items:
        return await shared.embed(service, http, card, inputs, dimensions)
    await while_connected(http, service.wake(card.name))
    return np.empty((0, card.dimensions), np.float32)
