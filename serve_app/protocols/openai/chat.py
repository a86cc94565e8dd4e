"""POST /v1/chat/completions"""

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.errors import RequestError
from serve_app.protocols.http import read_body
from serve_app.protocols.openai.replies import Json, reply, token_text
from serve_app.protocols.openai.schema import ChatBody
from serve_app.service import Service
from serve_app.types import Chat, Delta, Request


async def create_chat_completion(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, ChatBody)
    card = service.card(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = Request(
        card.name,
        Chat([message.for_template() for message in body.messages]),
        body.sampling(
            card, max_tokens=limit, logprobs=body.top_logprobs if body.logprobs else None
        ),
        skip_special_tokens=body.skip_special_tokens,
    )
    return await reply(http, body, await service.prepare(request), _ChatShape())


class _ChatShape:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, answer: Delta) -> Json:
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        return {"message": message, "logprobs": _logprobs(answer)}

    def chunk(self, delta: Delta, first: bool) -> Json:
        # The role rides with the first text, since benchmarks time the first chunk.
        role = {"role": "assistant"} if first else {}
        return {"delta": {**role, "content": delta.text}, "logprobs": _logprobs(delta)}


def _logprobs(delta: Delta) -> Json | None:
    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}

    content = [
        entry(token.piece, token.logprob) | {"top_logprobs": [entry(*p) for p in token.likeliest]}
        for token in delta.tokens
    ]
    return {"content": content, "refusal": None} if content else None
