"""POST /v1/embeddings, as OpenAI has it; and /v2/embed, as Cohere has."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag
from pydantic_core import to_json
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.protocols.http import context_of, read_body
from serve_app.protocols.retrieval.shared import (
    Encoding,
    InputList,
    Positive,
    TokenLimit,
    embed,
    prompts_for,
    truncation,
    vector_json,
    vectors_response,
)
from serve_app.protocols.wire import Items, Wire
from serve_app.service import Service
from serve_app.types import Inputs

TokenIds = Annotated[Items[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]


def _shape(value: Any) -> str:
    if not isinstance(value, list):
        return "<text>"
    first = value[0] if value else ""
    return {int: "<ids>", list: "<lists>"}.get(type(first), "<texts>")


class EmbeddingsBody(Wire):
    """Texts to embed. The fields after `encoding_format` are other servers' extensions."""

    model: str | None = None
    input: Annotated[
        Annotated[str, Tag("<text>")]
        | Annotated[InputList[str], Tag("<texts>")]
        | Annotated[TokenIds, Tag("<ids>")]
        | Annotated[InputList[TokenIds], Tag("<lists>")],
        Discriminator(_shape),
    ]
    dimensions: Positive | None = None
    encoding_format: Encoding = "float"
    truncate: bool | None = None
    truncate_prompt_tokens: TokenLimit | None = None
    prompt_name: str | None = Field(default=None, max_length=200)
    input_type: str | None = Field(default=None, max_length=200)


class CohereEmbedBody(Wire):
    """Texts to embed, in Cohere's words."""

    unsupported = {"images": ([],), "inputs": ([],)}  # noqa: RUF012 (the base declares it)

    model: str | None = None
    texts: InputList[str]
    input_type: str | None = Field(default=None, max_length=200)
    output_dimension: Positive | None = None
    embedding_types: Annotated[Items[Encoding], Field(min_length=1)] = ["float"]  # noqa: RUF012
    truncate: Literal["NONE", "END"] | None = None
    max_tokens: Positive | None = None


async def create_embeddings(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, EmbeddingsBody)
    card = service.card(body.model, "embed")
    is_single = _shape(body.input) in ("<text>", "<ids>")
    items: Any = [body.input] if is_single else body.input
    inputs = Inputs(
        items,
        "input" if is_single else "input[{}]",
        prompt_names=[body.prompt_name] if body.prompt_name else prompts_for(body.input_type),
        needs_prompt=bool(body.prompt_name),
        **truncation(body.truncate, body.truncate_prompt_tokens),
    )
    vectors = await embed(service, http, card, inputs, body.dimensions)
    tokens = context_of(http.scope).record.prompt_tokens
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}

    def write() -> bytes:
        data = b",".join(
            b'{"object":"embedding","index":%d,"embedding":%s}'
            % (index, vector_json(vector, body.encoding_format))
            for index, vector in enumerate(vectors)
        )
        parts = data, to_json(card.name), to_json(usage)
        return b'{"object":"list","data":[%s],"model":%s,"usage":%s}' % parts

    return await vectors_response(vectors, write)


async def cohere_embed(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, CohereEmbedBody)
    card = service.card(body.model, "embed")
    truncate = None if body.truncate is None else body.truncate == "END"
    inputs = Inputs(
        body.texts,
        "texts[{}]",
        prompt_names=prompts_for(body.input_type),
        truncate=truncate,
        max_tokens=body.max_tokens,
    )
    vectors = await embed(service, http, card, inputs, body.output_dimension, "output_dimension")
    record = context_of(http.scope).record
    meta = {"billed_units": {"input_tokens": record.prompt_tokens}}

    def write() -> bytes:
        by_type = b",".join(
            b'"%s":[%s]' % (kind.encode(), b",".join(vector_json(v, kind) for v in vectors))
            for kind in dict.fromkeys(body.embedding_types)
        )
        parts = to_json(record.id), by_type, to_json(meta)
        return b'{"id":%s,"response_type":"embeddings_by_type","embeddings":{%s},"meta":%s}' % parts

    return await vectors_response(vectors, write)
