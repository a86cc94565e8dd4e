"""Speculative decoding: how many guessed tokens a step checks, and whose.

Each guess is one more row, from which the sampler draws as if the guesses before it were true. A
draw depends only on (seed, position), so the rows up to the first wrong guess give exactly the
tokens that as many steps would have given.
"""

from collections import Counter
from itertools import accumulate
from operator import itemgetter, mul
from typing import NamedTuple, Protocol, TypeAlias

from serve_app.engine.sequence import Sequence

# For each sequence, what it would be after one guess, after two, and so on.
Drafts: TypeAlias = dict[Sequence, list[Sequence]]

LONGEST_DRAFT = 11


class RowCosts(NamedTuple):
    """What one more row adds to a step, as a share of the time of a step with one row."""

    cheap_rows: int  # up to here a step mostly waits for its weights
    cheap: float
    dear: float
    most_rows: int  # with this many, a batch is full

    def of_step(self, rows: int) -> float:
        cheap_rows = min(rows, self.cheap_rows)
        return 1 + (cheap_rows - 1) * self.cheap + (rows - cheap_rows) * self.dear


class Drafter(Protocol):
    cost: float  # of a guess, as a share of what the model takes for a token

    def chances(self, sequence: Sequence) -> list[float]:
        """For each guess that it could make now, how likely that is if those before are right."""
        ...

    def guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many next tokens for each sequence."""
        ...

    def forget(self, sequence: Sequence) -> None: ...


class Speculator:
    def __init__(self, drafter: Drafter, costs: RowCosts) -> None:
        self.drafter, self._costs = drafter, costs

    def draft(self, streams: list[Sequence], room: int) -> Drafts:
        """Drafts of at most `room` tokens in all."""
        room = min(room, self._costs.most_rows - len(streams))
        if room <= 0 or not (counts := self._worthwhile(streams, room)):
            return {}
        guesses = self.drafter.guess(counts)
        return {sequence: _futures(sequence, tokens) for sequence, tokens in guesses.items()}

    def _worthwhile(self, streams: list[Sequence], room: int) -> dict[Sequence, int]:
        """Take the likeliest guesses, as many as give the most tokens for the time."""
        offers = [
            (chance, sequence)
            for sequence in streams
            for chance in accumulate(self.drafter.chances(sequence), mul)
        ]
        offers.sort(key=itemgetter(0), reverse=True)
        counts: Counter[Sequence] = Counter()
        tokens, rows = float(len(streams)), len(streams)
        best, best_speed = {}, tokens / self._costs.of_step(rows)
        for chance, sequence in offers[:room]:
            counts[sequence] += 1
            tokens, rows = tokens + chance, rows + 1
            # A drafter that is a model takes a step for each guess of the longest draft.
            depth = max(counts.values())
            drafting = self.drafter.cost * depth * self._costs.of_step(len(counts))
            if (speed := tokens / (self._costs.of_step(rows) + drafting)) > best_speed:
                best, best_speed = dict(counts), speed
        return best


def _futures(sequence: Sequence, tokens: list[int]) -> list[Sequence]:
    futures = [sequence]
    for token in tokens:
        if not (future := futures[-1].supposing(token)):
            break
        futures.append(future)
    return futures[1:]
