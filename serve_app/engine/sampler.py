"""From logits to tokens. A draw depends only on (seed, position), so any replica repeats it."""

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.sequence import Sequence
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.sampling import CHOICE, NO_TOKEN, sample
from serve_app.kernels.cpu.team import Team
from serve_app.types import Score

Logits = NDArray[np.float32]
_MASK = 2**64 - 1


class Sampler:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._scratch = np.empty((0, 0, 0), np.float32)

    def choose(self, logits: Logits, sequences: list[Sequence]) -> list[int | None]:
        """The next token of each sequence, or None where none can be chosen. Changes `logits`."""
        for row, sequence in zip(logits, sequences, strict=True):
            penalize(row, sequence)
        width = -(-logits.shape[1] // LANES) * LANES + LANES
        if self._scratch.shape[2] != width:
            self._scratch = np.empty((self._team.size, 2, width), np.float32)
        choices = np.array([_choice(sequence) for sequence in sequences], CHOICE)
        tokens = np.empty(len(sequences), np.int64)
        self._team.run(sample, logits, choices, self._scratch, tokens, alone=len(sequences) == 1)
        return [None if token == NO_TOKEN else token for token in tokens.tolist()]


def _choice(sequence: Sequence) -> tuple[float, ...]:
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


def penalize(row: Logits, sequence: Sequence) -> None:
    """Apply bias, penalties, `min_tokens` and any grammar.

    Only the repetition penalty counts the prompt.
    """
    params = sequence.sampling
    if params.logit_bias:
        row[list(params.logit_bias)] += np.array(list(params.logit_bias.values()), np.float32)
    if (penalty := params.repetition_penalty) != 1:
        seen = np.array(sequence.tokens)[sequence.prompt_length * sequence.job.encoder_decoder :]
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if (params.frequency_penalty or params.presence_penalty) and sequence.generated:
        tokens, counts = np.unique(sequence.tokens[sequence.prompt_length :], return_counts=True)
        row[tokens] -= params.frequency_penalty * counts + params.presence_penalty
    if sequence.generated < params.min_tokens:
        row[list(sequence.stop_tokens)] = -np.inf
    if sequence.grammar:
        np.putmask(row, ~sequence.grammar.allowed(len(row)), -np.inf)


def score(row: Logits, token: int, alternatives: int) -> Score:
    logprobs = row - row.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(alternatives, len(row))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    ranked = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: (-pair[1], pair[0]))
    return Score(float(logprobs[token]), ranked)
