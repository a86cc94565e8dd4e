"""POST /rerank, /v1/rerank and /v2/rerank: Jina's, vLLM's, Cohere's and TEI's shapes."""

from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from serve_app.errors import RequestError
from serve_app.protocols.http import context_of, read_body
from serve_app.protocols.retrieval.shared import InputList, Positive, TokenLimit, embed, truncation
from serve_app.protocols.wire import Count, Json, OrText, Wire
from serve_app.service import Service
from serve_app.types import Inputs

_COHERE_V2 = "/v2/rerank"


class Document(Wire):
    """A text to rank."""

    text: str


class RerankBody(Wire):
    """A query, with `documents`; or with `texts`, which is how TEI's clients ask."""

    unsupported = {"rank_fields": (["text"],), "truncation_direction": ("right", "Right")}  # noqa: RUF012

    model: str | None = None
    query: str = Field(min_length=1)
    documents: (
        InputList[Annotated[Document, BeforeValidator(OrText(lambda text: {"text": text}))]] | None
    ) = None
    texts: InputList[str] | None = None
    instruction: str | None = None
    top_n: Count = 0  # 0 is all
    return_documents: bool | None = None
    return_text: bool = False
    raw_scores: bool = False
    truncate: bool | None = None
    truncate_prompt_tokens: TokenLimit | None = None
    max_tokens_per_doc: Positive | None = None


async def rerank(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, RerankBody)
    if (body.documents is None) == (body.texts is None):
        raise RequestError("Give either 'documents' or 'texts'.", "documents")
    card = service.card(body.model, "rerank")
    texts = body.texts or [document.text for document in body.documents or ()]
    # Cohere's clients expect a pair that is still too long to be cut further.
    truncate = True if body.max_tokens_per_doc and body.truncate is None else body.truncate
    inputs = Inputs(
        texts,
        "texts[{}]" if body.texts else "documents[{}]",
        query=body.query,
        instruction=body.instruction,
        max_document_tokens=body.max_tokens_per_doc,
        **truncation(truncate, body.truncate_prompt_tokens),
    )
    logits = (await embed(service, http, card, inputs))[:, 0].astype(np.float64)
    scores = (logits if body.raw_scores else np.exp(-np.logaddexp(0, -logits))).tolist()
    ranked = np.argsort(-logits, kind="stable")[: body.top_n or None].tolist()

    def tei_result(index: int) -> Json:
        text = {"text": texts[index]} if body.return_text else {}
        return {"index": index, "score": scores[index], **text}

    if body.texts:
        return JSONResponse([tei_result(index) for index in ranked])
    returns_documents = body.return_documents
    if returns_documents is None:
        returns_documents = not http.url.path.endswith(_COHERE_V2)

    def result(index: int) -> Json:
        document = {"document": {"text": texts[index]}} if returns_documents else {}
        return {"index": index, "relevance_score": scores[index], **document}

    record = context_of(http.scope).record
    usage = {"prompt_tokens": record.prompt_tokens, "total_tokens": record.prompt_tokens}
    results = [result(index) for index in ranked]
    return JSONResponse({"id": record.id, "model": card.name, "usage": usage, "results": results})
