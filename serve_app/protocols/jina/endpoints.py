"""Jina's /chat and /stream."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, ClassVar

from pydantic import Field

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.cumulative import texts_so_far
from serve_app.protocols.gate import Gate, keys_in, new_id
from serve_app.protocols.jina.wire import Frame, error_reply, read, text_reply
from serve_app.protocols.limits import check_depth, parse_aside
from serve_app.protocols.openai.conversation import Message
from serve_app.protocols.wire import Count, Wire
from serve_app.service import Generation, Service
from serve_app.types import Chat, Request

_DEFAULT_MAX_TOKENS = 512


class _GenerationConfig(Wire):
    """A document's `gen_conf`, whose fields are named as in transformers."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(["num_beams", "num_return_sequences", "typical_p", "guidance_scale"], (1,)),
        **dict.fromkeys(["no_repeat_ngram_size", "penalty_alpha", "min_length"], (0,)),
        **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"], (0,)),
        **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"], ()),
        "encoder_repetition_penalty": (1,),
        "token_healing": (False,),
        **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens"], ([],)),
        **dict.fromkeys(["force_words_ids", "sequence_bias"], ([],)),
        **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "max_time"], ()),
    }

    model: str | None = None
    max_new_tokens: Count | None = None
    max_length: Count | None = None
    min_new_tokens: Count | None = None
    do_sample: bool = False
    temperature: wire.Temperature | None = None
    top_p: wire.Share | None = None
    top_k: wire.TopK | None = None
    min_p: wire.Share | None = None
    repetition_penalty: wire.RepetitionPenalty | None = None
    stop_strings: wire.Stops = Field([])
    eos_token_id: int | wire.Items[int] = Field([])


class _Document(Wire):
    """A chat request, as Jina's client sends it."""

    message: wire.Messages[Message]
    gen_conf: _GenerationConfig = _GenerationConfig.model_construct()


async def stream_doc(
    gate: Gate, frame: Frame, metadata: Mapping[str, str]
) -> AsyncGenerator[Frame]:
    given_id = metadata.get("request_id")
    with gate.request(given_id or new_id(), "gRPC stream_doc", metadata) as context:
        request_id = ""
        size = len(frame.data)
        try:
            request_id, endpoint, data = await parse_aside(size, read, frame, context.limits)
            conf = data.get("gen_conf")  # Jina's own client sends no metadata
            key = conf.get("api_key") if isinstance(conf, dict) else None
            context.admit([*keys_in(metadata), key if isinstance(key, str) else ""])
            if endpoint not in ("/chat", "/stream"):
                problem = f"There is no endpoint {endpoint[:200]!r}; use /chat or /stream."
                raise RequestError(problem)
            check_depth(data, context.limits)
            document = await parse_aside(size, wire.validate, _Document, data, context.limits)
            async with aclosing(texts_so_far(await _prepare(context.service, document))) as texts:
                async for text in texts:
                    if endpoint == "/stream":
                        yield text_reply(request_id, text)
            if endpoint == "/chat":
                yield text_reply(request_id, text)
            context.end()
        except Exception as error:
            yield error_reply(request_id, context.fail(error))


async def _prepare(service: Service, document: _Document) -> Generation:
    conf = document.gen_conf
    card = service.card(conf.model)
    by_length = conf.max_new_tokens is None and conf.max_length is not None
    limit = _DEFAULT_MAX_TOKENS if conf.max_new_tokens is None else conf.max_new_tokens
    usual = card.sampling_defaults.get("temperature") or 1.0  # a greedy model's is 0
    temperature = usual if conf.temperature is None else conf.temperature
    ends = conf.eos_token_id
    sampling = wire.sampling(
        card,
        **conf.model_dump(include={"top_p", "top_k", "min_p", "repetition_penalty"}),
        max_tokens=None if by_length else limit,
        temperature=temperature if conf.do_sample else 0,
        stop=conf.stop_strings,
        stop_token_ids=[ends] if isinstance(ends, int) else ends,
    )
    chat = Chat([message.for_chat() for message in document.message])
    generation = await service.prepare(Request(card.name, chat, sampling))
    generation = generation.without_end(conf.min_new_tokens or 0)
    if not by_length:
        return generation
    length = len(generation.job.prompt)
    if (conf.max_length or 0) <= length:
        raise RequestError(f"'max_length' leaves no room after a prompt of {length} tokens.")
    return generation.limited((conf.max_length or 0) - length)
