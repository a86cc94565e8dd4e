"""The ExLlama WebSocket, at any path that nothing else claims."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic import Field
from pydantic_core import from_json

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.cumulative import texts_so_far
from serve_app.protocols.gate import RequestContext
from serve_app.protocols.limits import check_depth
from serve_app.protocols.wire import Count, Json, Wire
from serve_app.service import Service
from serve_app.text.vocabulary import Vocabulary
from serve_app.types import ModelCard, Request, Text


class _Header(Wire):
    """The two fields of every message, which every reply repeats."""

    action: str
    request_id: Any


class _Text(Wire):
    """An `estimateToken` message."""

    text: str


class _Trim(_Text):
    """A `leftTrim` message."""

    length: Count = Field(alias="desiredLen")


class _Infer(_Text):
    """A message that asks for an answer."""

    max_new: Count = Field(alias="maxNew")
    temperature: wire.Temperature | None = Field(None, alias="temp")
    top_p: wire.Share | None = None
    top_k: wire.TopK | None = None
    repetition_penalty: wire.RepetitionPenalty | None = Field(None, alias="rep_pen")
    stop: str = Field("", alias="stopToken", max_length=1024)


async def respond(
    model: str | None, context: RequestContext, message: str | RequestError
) -> AsyncGenerator[Json]:
    header: Json = {"action": None, "request_id": None}
    try:
        data = _parse(message)
        header = {name: data.get(name) for name in header}
        check_depth(data, context.limits)
        action = wire.validate(_Header, data, context.limits).action
        async with aclosing(_act(context, context.service.card(model), action, data)) as replies:
            async for reply in replies:
                yield header | reply
    except Exception as error:
        yield header | {"error": context.fail(error).message}


def _parse(message: str | RequestError) -> Json:
    if isinstance(message, RequestError):
        raise message
    try:
        data = from_json(message.removeprefix("\ufeff"), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The frame is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise RequestError("The frame must be a JSON object.")
    return data


async def _act(
    context: RequestContext, card: ModelCard, action: str, data: Json
) -> AsyncGenerator[Json]:
    service = context.service
    limits = context.limits

    async def tokenize(text: str) -> list[int]:
        return await service.tokenizers.tokenize(card.base, Text(text, add_special_tokens=False))

    # Not strictly, since these clients may send numbers as strings.
    if action == "echo":
        yield {}
    elif action == "estimateToken":
        yield {"response": len(await tokenize(wire.validate(_Text, data, limits).text))}
    elif action == "leftTrim":
        trim = wire.validate(_Trim, data, limits, strict=False)
        tokens = await tokenize(trim.text)
        vocabulary = await service.tokenizers.vocabulary(card.base)
        cut = len(tokens) - trim.length
        yield {"response": _tail_text(vocabulary, tokens[cut:]) if cut > 0 else trim.text}
    else:
        infer = wire.validate(_Infer, data, limits, strict=False)
        async with aclosing(_infer(service, card, infer, action != "oneShotInfer")) as replies:
            async for reply in replies:
                yield reply


async def _infer(
    service: Service, card: ModelCard, infer: _Infer, stream: bool
) -> AsyncGenerator[Json]:
    room = card.max_context - infer.max_new
    if room < 1:
        raise RequestError(
            f"'maxNew' must be below the context length, {card.max_context}.", "maxNew"
        )
    sampling = wire.sampling(
        card,
        **infer.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty"}),
        max_tokens=infer.max_new,
        stop=infer.stop.split(",") if stream else [infer.stop],
    )
    generation = await service.prepare(
        Request(card.name, Text(infer.text, keep_last=room), sampling)
    )
    prompt = list(generation.job.prompt)
    vocabulary = generation.vocabulary
    used = infer.text
    if len(prompt) == room:
        has_bos = prompt[0] in vocabulary.special
        used = _tail_text(vocabulary, prompt[1:] if has_bos else prompt)
    async with aclosing(texts_so_far(generation)) as texts:
        async for response in texts:
            if stream and response:
                yield {"response": response, "utilContext": used + response}
    yield {"response": f"{response}</s>" if stream else response, "utilContext": used + response}


def _tail_text(vocabulary: Vocabulary, tokens: list[int]) -> str:
    return vocabulary.decode(tokens).lstrip("\ufffd")  # the cut may fall inside a character
