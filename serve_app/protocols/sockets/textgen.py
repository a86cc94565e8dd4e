"""The text-generation WebSocket, at /api/v1/stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from pydantic import Field
from pydantic_core import from_json

from serve_app.config import Limits
from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.gate import RequestContext
from serve_app.protocols.limits import check_depth
from serve_app.protocols.wire import Count, Json, Wire
from serve_app.service import Generation, Service
from serve_app.types import Request, Text

_TOTAL_TOKENS = 1000
_TOKENS_AFTER_LONG_PROMPT = 256


class _Prompt(Wire):
    """A prompt with its settings, as text-generation-webui's clients send it."""

    prompt: str
    max_new_tokens: Count | None = None
    do_sample: bool = True
    temperature: wire.Temperature = 1.0
    top_p: wire.Share = 0.9
    top_k: wire.TopK | None = None
    repetition_penalty: wire.RepetitionPenalty | None = None
    seed: wire.Seed = -1
    stopping_strings: wire.Stops = Field([])
    truncation_length: Count | None = None
    add_bos_token: bool = True
    ban_eos_token: bool = False


async def respond(
    model: str | None, echo_plain: bool, context: RequestContext, message: str | RequestError
) -> AsyncGenerator[Json]:
    sent = 0
    ending = {}
    try:
        if isinstance(message, RequestError):
            raise message
        given = _as_json_prompt(message, context.limits)
        prompt = given or _Prompt.model_construct(prompt=message, stopping_strings=["Human:"])
        generation = await _prepare(context.service, model, prompt, echo_plain and not given)
        async with aclosing(generation.deltas()) as deltas:
            async for delta in deltas:
                if delta.text:
                    yield {"event": "text_stream", "message_num": sent, "text": delta.text}
                    sent += 1
    except Exception as error:
        ending = {"error": context.fail(error).message}
    yield {"event": "stream_end", "message_num": sent, **ending}


def _as_json_prompt(message: str, limits: Limits) -> _Prompt | None:
    data = None
    with suppress(ValueError):
        data = from_json(message.removeprefix("\ufeff"))
    if not isinstance(data, dict) or "prompt" not in data:
        return None
    check_depth(data, limits)
    return wire.validate(_Prompt, data, limits, strict=False)


async def _prepare(service: Service, model: str | None, prompt: _Prompt, echo: bool) -> Generation:
    card = service.card(model)
    keep_last = None
    if prompt.truncation_length:
        room = min(prompt.truncation_length, card.max_context)
        wanted = prompt.max_new_tokens or _TOKENS_AFTER_LONG_PROMPT
        keep_last = max(1, room - wanted if wanted < room else room // 2)
    sampling = wire.sampling(
        card,
        **prompt.model_dump(include={"top_p", "top_k", "repetition_penalty"}),
        max_tokens=prompt.max_new_tokens,
        temperature=prompt.temperature if prompt.do_sample else 0,
        seed=None if prompt.seed == -1 else prompt.seed,
        stop=prompt.stopping_strings,
    )
    text = Text(prompt.prompt, prompt.add_bos_token, keep_last)
    generation = await service.prepare(Request(card.name, text, sampling, echo))
    if prompt.ban_eos_token:
        generation = generation.without_end(card.max_context)
    if prompt.max_new_tokens is not None:
        return generation
    left = _TOTAL_TOKENS - len(generation.job.prompt)
    return generation.limited(left if left > 0 else _TOKENS_AFTER_LONG_PROMPT)
