"""From logits in main memory to tokens."""

import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.engine.draws import UNIFORM
from serve_app.engine.sampling import (
    NO_TOKEN,
    SampleRows,
    Samples,
    first_repeatable,
    logit_offsets,
    next_draws,
)
from serve_app.engine.sequence import Sequence
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.sampling import DRAW, sample
from serve_app.kernels.cpu.team import Team
from serve_app.types import Score

Logits = NDArray[np.float32]


class CpuSampler:
    """The `Sampler` for NumPy arrays, on the sampling kernel."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._scratch = np.empty((0, 0, 0), np.float32)

    def sample(self, logits: Logits, rows: SampleRows) -> Samples:
        if not rows.known and not rows.scored:
            return Samples(self.choose(logits, rows.sequences), {})
        tokens = [rows.known.get(row, NO_TOKEN) for row in range(len(logits))]
        if unknown := [row for row in range(len(logits)) if row not in rows.known]:
            # Indexing copies, which leaves the raw logits for the scores.
            chosen = self.choose(logits[unknown], [rows.sequences[row] for row in unknown])
            for row, token in zip(unknown, chosen, strict=True):
                tokens[row] = token
        scores = {
            row: score(logits[row], tokens[row], count)
            for row, count in rows.scored.items()
            if tokens[row] != NO_TOKEN
        }
        return Samples(tokens, scores)

    def choose(self, logits: Logits, sequences: list[Sequence]) -> list[int]:
        """The next token of each sequence, or NO_TOKEN. Changes `logits`."""
        for row, sequence in enumerate(sequences):
            if sequence.has_penalties or sequence.is_constrained:
                penalize(logits[row], sequence)
        width = (ceil_div(logits.shape[1], LANES) + 1) * LANES
        if self._scratch.shape[2] != width:
            self._scratch = np.empty((self._team.size, 2, width), np.float32)
        draws = next_draws(sequences)[:, : UNIFORM + 1].copy().view(DRAW).ravel()
        tokens = np.empty(len(sequences), np.int64)
        self._team.run(sample, logits, draws, self._scratch, tokens, alone=len(sequences) == 1)
        chosen: list[int] = tokens.tolist()
        return chosen


def penalize(row: Logits, sequence: Sequence) -> None:
    """Apply the sequence's offsets, its penalties, and any grammar."""
    params = sequence.sampling
    if offsets := logit_offsets(sequence):
        row[list(offsets)] += np.array(list(offsets.values()), np.float32)
    if (penalty := params.repetition_penalty) != 1:
        seen = np.array(sequence.tokens)[first_repeatable(sequence) :]
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if (params.frequency_penalty or params.presence_penalty) and sequence.num_generated_tokens:
        answer, counts = np.unique(
            sequence.tokens[sequence.num_prompt_tokens :], return_counts=True
        )
        row[answer] -= params.frequency_penalty * counts + params.presence_penalty
    if sequence.grammar:
        np.putmask(row, ~sequence.grammar.allowed(len(row)), -np.inf)


def score(row: Logits, token: int, top_logprobs: int) -> Score:
    logprobs = row - row.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(top_logprobs, len(row))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    ranked = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: (-pair[1], pair[0]))
    return Score(float(logprobs[token]), ranked)
