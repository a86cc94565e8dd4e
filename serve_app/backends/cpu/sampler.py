"""From logits in main memory to tokens."""

import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.engine.sampling import Adjustment, SampleRow, adjustments, next_draw
from serve_app.engine.sequence import Sequence
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.sampling import DRAW, NO_TOKEN, sample
from serve_app.kernels.cpu.team import Team
from serve_app.types import Score

Logits = NDArray[np.float32]


class CpuSampler:
    """The `Sampler` for NumPy arrays, on the sampling kernel."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._scratch = np.empty((0, 0, 0), np.float32)

    def sample(self, logits: Logits, rows: list[SampleRow]) -> None:
        if unknown := [row for row in rows if row.token is None]:
            # Indexing copies, which leaves the raw logits for the scores.
            in_place = len(unknown) == len(logits) and all(r.top_logprobs is None for r in unknown)
            chosen = logits if in_place else logits[[row.index for row in unknown]]
            tokens = self.choose(chosen, [row.sequence for row in unknown])
            for row, token in zip(unknown, tokens, strict=True):
                row.token = token
        for row in rows:
            if row.token is not None and row.top_logprobs is not None:
                row.score = score(logits[row.index], row.token, row.top_logprobs)

    def choose(self, logits: Logits, sequences: list[Sequence]) -> list[int | None]:
        """The next token of each sequence, or None where none can be chosen. Changes `logits`."""
        for row, sequence in zip(logits, sequences, strict=True):
            penalize(row, sequence)
        width = (ceil_div(logits.shape[1], LANES) + 1) * LANES
        if self._scratch.shape[2] != width:
            self._scratch = np.empty((self._team.size, 2, width), np.float32)
        draws = np.array([next_draw(sequence) for sequence in sequences], DRAW)
        tokens = np.empty(len(sequences), np.int64)
        self._team.run(sample, logits, draws, self._scratch, tokens, alone=len(sequences) == 1)
        return [None if token == NO_TOKEN else token for token in tokens.tolist()]


def penalize(row: Logits, sequence: Sequence) -> None:
    """Apply the sequence's adjustments, and any grammar."""
    for adjustment, tokens, amount in adjustments(sequence):
        if adjustment == Adjustment.REPETITION:
            row[tokens] = np.where(row[tokens] > 0, row[tokens] / amount, row[tokens] * amount)
        else:
            row[tokens] += amount
    if sequence.grammar:
        np.putmask(row, ~sequence.grammar.allowed(len(row)), -np.inf)


def score(row: Logits, token: int, top_logprobs: int) -> Score:
    logprobs = row - row.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(top_logprobs, len(row))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    ranked = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: (-pair[1], pair[0]))
    return Score(float(logprobs[token]), ranked)
