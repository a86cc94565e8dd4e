"""Speculative decoding: how many draft tokens a step verifies, and whose.

Each draft token is one more row, from which the sampler draws as if the draft up to there were
right. A draw depends only on (seed, position), so the rows up to the first wrong draft token give
exactly the tokens that as many steps would have given.
"""

from collections import Counter
from itertools import accumulate
from operator import itemgetter, mul
from typing import Protocol, TypeAlias

from serve_app.engine.row_costs import RowCosts
from serve_app.engine.sequence import Sequence

# For each sequence, its fork after one draft token, after two, and so on.
Drafts: TypeAlias = dict[Sequence, list[Sequence]]

MAX_DRAFT_TOKENS = 11


class Drafter(Protocol):
    """Proposes a sequence's next tokens more cheaply than the model computes them."""

    cost: float  # of a draft token, as a share of what the model takes for a token

    def acceptance_rates(self, sequence: Sequence) -> list[float]:
        """For each token that it could propose now, its chance if those before are right."""
        ...

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many next tokens for each sequence."""
        ...

    def forget(self, sequence: Sequence) -> None: ...


class Speculator:
    """Asks a drafter for just those tokens that are likely to repay their rows."""

    def __init__(self, drafter: Drafter, costs: RowCosts) -> None:
        self.drafter = drafter
        self.costs = costs

    def draft(self, sequences: list[Sequence], room: int) -> Drafts:
        """Drafts of at most `room` tokens in all."""
        counts = self._draft_lengths(sequences, room)
        if not counts:
            return {}
        proposals = self.drafter.propose(counts)
        return {sequence: _forks(sequence, tokens) for sequence, tokens in proposals.items()}

    def would_draft(self, sequences: list[Sequence], room: int) -> bool:
        """Whether `draft` would ask its drafter for any tokens."""
        return bool(self._draft_lengths(sequences, room))

    def _draft_lengths(self, sequences: list[Sequence], room: int) -> dict[Sequence, int]:
        """Take the likeliest draft tokens, as many as give the most tokens for the time."""
        room = min(room, self.costs.max_rows - len(sequences))
        if room <= 0:
            return {}
        candidates = [
            (chance, sequence)
            for sequence in sequences
            for chance in accumulate(self.drafter.acceptance_rates(sequence), mul)
        ]
        candidates.sort(key=itemgetter(0), reverse=True)
        counts: Counter[Sequence] = Counter()
        rows = len(sequences)
        expected_tokens = float(rows)
        best: dict[Sequence, int] = {}
        best_speed = expected_tokens / self.costs.of_step(rows)
        for chance, sequence in candidates[:room]:
            counts[sequence] += 1
            rows += 1
            expected_tokens += chance
            # A drafter that is a model takes a step for each token of the longest draft.
            depth = max(counts.values())
            drafting = self.drafter.cost * depth * self.costs.of_step(len(counts))
            speed = expected_tokens / (self.costs.of_step(rows) + drafting)
            if speed > best_speed:
                best = dict(counts)
                best_speed = speed
        return best


def _forks(sequence: Sequence, draft_tokens: list[int]) -> list[Sequence]:
    forks = []
    for token in draft_tokens:
        fork = sequence.fork(token)
        if fork is None:
            break
        forks.append(fork)
        sequence = fork
    return forks
