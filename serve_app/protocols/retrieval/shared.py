"""What the routes that embed or rerank share."""

import asyncio
import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from pydantic_core import to_json
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.errors import RequestError
from serve_app.protocols.http import while_connected
from serve_app.protocols.limits import AtMost
from serve_app.protocols.wire import Item, Items, Whole
from serve_app.service import Service
from serve_app.types import Inputs, ModelCard
from serve_app.vectors import normalized

Vectors = NDArray[np.float32]
Encoding = Literal["float", "base64"]

InputList = Annotated[Items[Item], Field(min_length=1), BeforeValidator(AtMost("inputs"))]
Positive = Annotated[int, Field(ge=1), Whole]
TokenLimit = Annotated[int, Field(ge=-1), Whole]  # vLLM's; -1 is the model's own

_FEW_NUMBERS = 20_000
_QUERY_PROMPTS = ("query", "search_query")
_DOCUMENT_PROMPTS = ("document", "passage", "corpus", "search_document")


def prompts_for(input_type: str | None) -> tuple[str, ...]:
    """The names that a model's prompt for this kind of input may have."""
    for names in (_QUERY_PROMPTS, _DOCUMENT_PROMPTS):
        if input_type and input_type in names:
            return (input_type, *names)
    return (input_type,) if input_type else ()


def truncation(truncate: bool | None, truncate_prompt_tokens: int | None) -> dict[str, Any]:
    """The fields of `Inputs` for these two fields of a request."""
    if truncate_prompt_tokens:
        return {"truncate": True, "max_tokens": max(0, truncate_prompt_tokens)}
    return {"truncate": truncate}


async def embed(
    service: Service,
    http: HttpRequest,
    card: ModelCard,
    inputs: Inputs,
    dimensions: int | None = None,
    field: str = "dimensions",
) -> Vectors:
    """The inputs' vectors, cut to their first `dimensions`. The work ends if the client leaves."""
    if dimensions and dimensions > card.dimensions:
        problem = f"'{field}' is {dimensions}, but {card.name!r} has only {card.dimensions}."
        raise RequestError(problem, field)
    vectors = await while_connected(http, service.embed(card, inputs))
    if not dimensions or dimensions == card.dimensions:
        return vectors
    cut = vectors[:, :dimensions]
    return normalized(cut) if card.normalizes else cut


def vector_json(vector: Vectors, encoding: Encoding) -> bytes:
    if encoding == "base64":
        return b'"%s"' % base64.b64encode(vector.astype("<f4").tobytes())
    return to_json(vector.tolist())


async def vectors_response(vectors: Vectors, write: Callable[[], bytes]) -> Response:
    """`write` should take a vector at a time, since nothing else runs while one call serializes."""
    body = write() if vectors.size < _FEW_NUMBERS else await asyncio.to_thread(write)
    return Response(body, media_type="application/json")
