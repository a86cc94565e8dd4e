"""POST /v1/completions"""

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.protocols.http import read_body
from serve_app.protocols.openai.replies import Json, reply, token_bytes, token_text
from serve_app.protocols.openai.schema import CompletionBody
from serve_app.service import Service
from serve_app.types import Delta, Request, ScoredToken

_DEFAULT_MAX_TOKENS = 256


async def create_completion(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, CompletionBody)
    card = service.card(body.model)
    default_limit = max(_DEFAULT_MAX_TOKENS, body.min_tokens or 0)
    sampling = body.sampling(
        card,
        max_tokens=default_limit if body.max_tokens is None else body.max_tokens,
        logprobs=body.logprobs,
        score_prompt=body.echo and body.logprobs is not None,
    )
    request = Request(card.name, body.prompt, sampling, body.echo, body.skip_special_tokens)
    return await reply(http, body, await service.prepare(request), _CompletionShape())


class _CompletionShape:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole(self, answer: Delta) -> Json:
        logprobs = {
            "tokens": [token_text(token.piece) for token in answer.tokens],
            "token_logprobs": [token.logprob for token in answer.tokens],
            "top_logprobs": [_top_logprobs(token) for token in answer.tokens],
            "text_offset": [token.offset for token in answer.tokens],
        }
        return {"text": answer.text, "logprobs": logprobs if answer.tokens else None}

    def chunk(self, delta: Delta, first: bool) -> Json:
        return self.whole(delta)


def _top_logprobs(token: ScoredToken) -> dict[str, float] | None:
    if token.logprob is None:
        return None
    # The chosen token is always listed. A letter and its byte token read the same, so the second
    # of them is spelt as bytes.
    top = {token_text(token.piece): token.logprob}
    for piece, logprob in token.likeliest:
        if (piece, logprob) != (token.piece, token.logprob):
            top[token_bytes(piece) if token_text(piece) in top else token_text(piece)] = logprob
    return dict(sorted(top.items(), key=lambda item: -item[1]))
