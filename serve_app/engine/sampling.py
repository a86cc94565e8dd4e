"""What every sampler shares."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.draws import draws_at
from serve_app.engine.sequence import Sequence
from serve_app.types import Score

NO_TOKEN = -1


@dataclass
class SampleRows:
    """What is wanted of each row of a step's logits: unless it is `known`, a sequence's next token.

    A row that is known as NO_TOKEN is passed over.
    """

    sequences: list[Sequence]
    known: dict[int, int] = field(default_factory=dict)  # by row
    scored: dict[int, int] = field(default_factory=dict)  # by row: how many likeliest to list too


class Samples(NamedTuple):
    """The results for `SampleRows`."""

    tokens: list[int]  # for every row; NO_TOKEN where the logits allow none
    scores: dict[int, Score]


class PendingSamples(NamedTuple):
    """Samples that a device may still be working on."""

    on_device: Any  # the tokens, for `Batch.sampled`
    wait: Callable[[], Samples]


class Sampler(Protocol):
    """Turns logits into tokens and scores, on the device that holds them."""

    def sample(self, logits: Any, rows: SampleRows) -> Samples:
        """May change `logits`."""
        ...


class OverlappingSampler(Sampler, Protocol):
    """The sampler of a runner that `can_overlap`."""

    def launch(self, logits: Any, rows: SampleRows) -> PendingSamples:
        """As `sample`, without waiting for the device."""
        ...


def next_draws(sequences: list[Sequence]) -> NDArray[np.float64]:
    """[sequences, `draws.COLUMNS`]: how each one's next token is drawn."""
    records = [sequence.draw_record for sequence in sequences]
    return draws_at(records, [len(sequence.tokens) for sequence in sequences])


def logit_offsets(sequence: Sequence) -> Mapping[int, float]:
    """What its bias and its `min_tokens` add to logits, before any penalty."""
    params = sequence.sampling
    if sequence.num_generated_tokens < params.min_tokens:
        return {**params.logit_bias, **dict.fromkeys(sequence.stop_tokens, -math.inf)}
    return params.logit_bias


def first_repeatable(sequence: Sequence) -> int:
    """The repetition penalty alone counts the prompt too, unless an encoder has read that."""
    return sequence.num_prompt_tokens if sequence.job.encoder_decoder else 0
