"""What every sampler shares. A draw depends only on (seed, position), so any replica repeats it."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from serve_app.engine.sequence import Sequence
from serve_app.types import Score

_MASK = 2**64 - 1


@dataclass(slots=True)
class SampleRow:
    """One row of a step's logits: what is wanted of it, and then the result."""

    index: int
    sequence: Sequence
    token: int | None = None  # None is to be sampled, and stays None if the logits allow no token
    top_logprobs: int | None = None  # score the token, and list this many of the likeliest
    score: Score | None = None


class Sampler(Protocol):
    """Turns logits into tokens and scores, on the device that holds them."""

    def sample(self, logits: Any, rows: list[SampleRow]) -> None:
        """Fill in `rows`, of which there is one for each row of logits. May change `logits`."""
        ...


class Adjustment(IntEnum):
    """A change to logits, in the order of applying. All but the repetition penalty are added."""

    BIAS = 0
    REPETITION = 1
    FREQUENCY = 2
    MIN_TOKENS = 3


class Draw(NamedTuple):
    """How one token is drawn."""

    temperature: float  # 0 is greedy
    top_k: float  # 0 is off
    top_p: float
    min_p: float
    uniform: float  # the random number


def next_draw(sequence: Sequence) -> Draw:
    params = sequence.sampling
    greedy = params.temperature < 1e-5 or params.top_p < 1e-8
    return Draw(
        temperature=0 if greedy else params.temperature,
        top_k=max(0, params.top_k),
        top_p=params.top_p,
        min_p=params.min_p,
        uniform=uniform(params.seed or 0, len(sequence.tokens)),
    )


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1): the SplitMix64 generator, started from the mixed seed, at `position`."""
    return (_mix(_mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) >> 11) / 2**53


def _mix(state: int) -> int:
    state &= _MASK
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31


def adjustments(sequence: Sequence) -> Iterator[tuple[Adjustment, Any, Any]]:
    """Bias, penalties and `min_tokens`, each as tokens and their amounts."""
    params = sequence.sampling
    if bias := params.logit_bias:
        yield Adjustment.BIAS, list(bias), np.array(list(bias.values()), np.float32)
    if params.repetition_penalty != 1:
        # It alone counts the prompt too, unless an encoder has read that.
        first = sequence.num_prompt_tokens if sequence.job.encoder_decoder else 0
        yield Adjustment.REPETITION, np.array(sequence.tokens)[first:], params.repetition_penalty
    if (params.frequency_penalty or params.presence_penalty) and sequence.num_generated_tokens:
        answer = sequence.tokens[sequence.num_prompt_tokens :]
        tokens, counts = np.unique(answer, return_counts=True)
        penalties = params.frequency_penalty * counts + params.presence_penalty
        yield Adjustment.FREQUENCY, tokens, -penalties
    if sequence.num_generated_tokens < params.min_tokens:
        yield Adjustment.MIN_TOKENS, list(sequence.stop_tokens), -np.inf
