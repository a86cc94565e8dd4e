"""From logits to tokens. A draw depends only on (seed, position), so any replica repeats it."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.sequence import Sequence
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.sampling import CHOICE, NO_TOKEN, sample
from serve_app.kernels.cpu.team import Team
from serve_app.types import Score

Logits = NDArray[np.float32]
_MASK = 2**64 - 1


@dataclass(slots=True)
class Reading:
    """What is wanted of one row of logits."""

    row: int
    sequence: Sequence
    token: int | None  # None is to be chosen, and stays None if the logits allow no token
    alternatives: int | None  # score the token, and list this many of the likeliest
    score: Score | None = None


class LogitsReader(Protocol):
    def read(self, logits: Any, readings: list[Reading]) -> None:
        """Fill in tokens and scores. There is a reading for each row. May change `logits`."""
        ...


class Change(IntEnum):
    """In the order in which they apply. All but the repetition penalty are added."""

    BIAS, REPETITION, FREQUENCY, MIN_TOKENS = range(4)


class Sampler:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._scratch = np.empty((0, 0, 0), np.float32)

    def read(self, logits: Logits, readings: list[Reading]) -> None:
        if due := [reading for reading in readings if reading.token is None]:
            # Indexing copies the rows, which leaves the raw logits for the scores.
            in_place = len(due) == len(logits) and all(r.alternatives is None for r in due)
            rows = logits if in_place else logits[[reading.row for reading in due]]
            tokens = self.choose(rows, [reading.sequence for reading in due])
            for reading, token in zip(due, tokens, strict=True):
                reading.token = token
        for reading in readings:
            if reading.token is not None and reading.alternatives is not None:
                reading.score = score(logits[reading.row], reading.token, reading.alternatives)

    def choose(self, logits: Logits, sequences: list[Sequence]) -> list[int | None]:
        """The next token of each sequence, or None where none can be chosen. Changes `logits`."""
        for row, sequence in zip(logits, sequences, strict=True):
            penalize(row, sequence)
        width = -(-logits.shape[1] // LANES) * LANES + LANES
        if self._scratch.shape[2] != width:
            self._scratch = np.empty((self._team.size, 2, width), np.float32)
        choices = np.array([draw_settings(sequence) for sequence in sequences], CHOICE)
        tokens = np.empty(len(sequences), np.int64)
        self._team.run(sample, logits, choices, self._scratch, tokens, alone=len(sequences) == 1)
        return [None if token == NO_TOKEN else token for token in tokens.tolist()]


def draw_settings(sequence: Sequence) -> tuple[float, ...]:
    """Temperature (0 is greedy), top_k (0 is off), top_p, min_p, and the number drawn."""
    params = sequence.sampling
    greedy = params.temperature < 1e-5 or params.top_p < 1e-8
    draw = uniform(params.seed or 0, len(sequence.tokens))
    return (
        0 if greedy else params.temperature,
        max(0, params.top_k),
        params.top_p,
        params.min_p,
        draw,
    )


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1): the SplitMix64 generator, started from the mixed seed, at `position`."""
    return (_mix(_mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) >> 11) / 2**53


def _mix(state: int) -> int:
    state &= _MASK
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31


def adjustments(sequence: Sequence) -> Iterator[tuple[Change, Any, Any]]:
    """Bias, penalties and `min_tokens`, each as tokens and their amounts.

    Only the repetition penalty counts the prompt.
    """
    params = sequence.sampling
    if bias := params.logit_bias:
        yield Change.BIAS, list(bias), np.array(list(bias.values()), np.float32)
    if params.repetition_penalty != 1:
        seen = np.array(sequence.tokens)[sequence.prompt_length * sequence.job.encoder_decoder :]
        yield Change.REPETITION, seen, params.repetition_penalty
    if (params.frequency_penalty or params.presence_penalty) and sequence.generated:
        tokens, counts = np.unique(sequence.tokens[sequence.prompt_length :], return_counts=True)
        yield Change.FREQUENCY, tokens, -params.frequency_penalty * counts - params.presence_penalty
    if sequence.generated < params.min_tokens:
        yield Change.MIN_TOKENS, list(sequence.stop_tokens), -np.inf


def penalize(row: Logits, sequence: Sequence) -> None:
    """Apply the sequence's adjustments, and any grammar."""
    for change, tokens, amount in adjustments(sequence):
        if change == Change.REPETITION:
            row[tokens] = np.where(row[tokens] > 0, row[tokens] / amount, row[tokens] * amount)
        else:
            row[tokens] += amount
    if sequence.grammar:
        np.putmask(row, ~sequence.grammar.allowed(len(row)), -np.inf)


def score(row: Logits, token: int, alternatives: int) -> Score:
    logprobs = row - row.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(alternatives, len(row))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    ranked = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: (-pair[1], pair[0]))
    return Score(float(logprobs[token]), ranked)
