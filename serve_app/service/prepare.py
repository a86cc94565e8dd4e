"""From a protocol's request to a generation that is ready to run."""

import secrets
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import RequestError, context_overflow, unknown_token
from serve_app.service.embedding import embed
from serve_app.service.generation import Generation
from serve_app.service.served import ServedModels
from serve_app.service.usage import UsageCounter
from serve_app.text.vocabulary import Vocabulary
from serve_app.types import (
    Chat,
    Encoded,
    Inputs,
    Job,
    ModelCard,
    Request,
    SamplingParams,
    Text,
)


class Service(ServedModels):
    """What the protocols can ask of the models that are served."""

    async def embed(self, card: ModelCard, inputs: Inputs) -> NDArray[np.float32]:
        """[inputs, dimensions]. A reranker's one dimension is its logit."""
        self._record.model = card.name
        for index, item in enumerate(inputs.items):
            if not item:
                field = inputs.field_of(index)
                raise RequestError(f"'{field}' is empty.", field)
        failover = self._failovers[card.base]
        return await embed(card, inputs, self.tokenizers.encode_inputs, failover, self._record)

    async def prepare(self, request: Request) -> Generation:
        """Tokenize and check a request, so that nothing is refused once a stream has begun."""
        card = self.card(request.model)
        sampling = request.sampling
        self._record.model = card.name
        check_ids(sampling.logit_bias, card, "logit_bias")
        check_ids(sampling.stop_token_ids, card, "stop_token_ids")
        if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
            raise RequestError("'min_tokens' is greater than 'max_tokens'.", "min_tokens")
        prompt = await self._encode(request, card)
        vocabulary = await self.tokenizers.vocabulary(card.base)
        job = Job(
            prompt.tokens,
            _settle(sampling, card, prompt, vocabulary),
            adapter=card.adapter,
            media=prompt.media,
            encoder_decoder=card.encoder_decoder,
            grammar=prompt.grammar,
            tenant=self._record.key,
            task="score" if sampling.max_tokens == 0 else "generate",
        )
        failover = self._failovers[card.base]
        counter = UsageCounter(self._record)
        return Generation(request, job, vocabulary, prompt.markup, failover, counter)

    async def _encode(self, request: Request, card: ModelCard) -> Encoded:
        prompt = request.prompt
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if isinstance(prompt, list) and not request.constraint:
            encoded = Encoded(prompt)
        else:
            encoded = await self.tokenizers.encode(card.base, prompt, request.constraint)
        if not encoded.tokens or (isinstance(prompt, Text) and not prompt.text + prompt.suffix):
            raise RequestError(f"'{field}' is empty.", field)
        needs_room = request.sampling.max_tokens != 0 and not card.encoder_decoder
        if len(encoded.tokens) + needs_room > card.max_context:
            raise context_overflow(card.max_context, len(encoded.tokens), field)
        check_ids(encoded.tokens, card, field)
        return encoded


def _settle(
    asked: SamplingParams, card: ModelCard, prompt: Encoded, vocabulary: Vocabulary
) -> SamplingParams:
    """Fill in what a replica cannot know, or must not choose for itself."""
    stop_tokens = set(asked.stop_token_ids)
    if not asked.ignore_eos:
        ends = {*card.end_tokens, *prompt.end_tokens, vocabulary.end_token}
        stop_tokens |= {end for end in ends if end is not None and 0 <= end < card.vocabulary}
    settled = replace(
        asked,
        seed=secrets.randbits(63) if asked.seed is None else asked.seed,
        stop=[*asked.stop, *prompt.stop],
        stop_token_ids=sorted(stop_tokens),
    )
    if card.encoder_decoder:
        most = card.max_context - 1  # the decoder starts with a token of its own
        limit = most if asked.max_tokens is None else min(most, asked.max_tokens)
        return replace(settled, max_tokens=limit, score_prompt=False)
    return settled


def check_ids(tokens: Collection[int], card: ModelCard, field: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < card.vocabulary:
            raise unknown_token(token, card.vocabulary, field)
