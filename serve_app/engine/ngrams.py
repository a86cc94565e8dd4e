"""Guessing that a text goes on as it did the last time that it ended the same way."""

from array import array
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from serve_app.engine.sequence import Sequence
from serve_app.engine.speculation import LONGEST_DRAFT

# How often the next token repeats too after a match of 1, 2, 3, ... tokens, in a new sequence.
_PRIOR = (0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85)
_LEARNING_RATE = 0.1


@dataclass
class _Record:
    """A sequence's hit rates, and its last guess."""

    rates: list[float] = field(default_factory=lambda: list(_PRIOR))
    start: int = 0
    matched: int = 0
    guess: list[int] = field(default_factory=list)

    def kinds(self) -> list[int]:
        """Each guess's index in `rates`. One that is right makes the match longer."""
        return [min(self.matched + i, len(_PRIOR)) - 1 for i in range(len(self.guess))]

    def learn(self, tokens: "array[int]") -> None:
        """Also from a guess that no step checked, so that backing off is not for ever."""
        for kind, guessed, true in zip(
            self.kinds(), self.guess, tokens[self.start :], strict=False
        ):
            self.rates[kind] += _LEARNING_RATE * ((guessed == true) - self.rates[kind])
            if guessed != true:
                break


class NgramDrafter:
    cost = 0.0

    def __init__(self) -> None:
        self._records: dict[Sequence, _Record] = {}

    def chances(self, sequence: Sequence) -> list[float]:
        record, tokens = self._records.setdefault(sequence, _Record()), sequence.tokens
        record.learn(tokens)
        record.start = len(tokens)
        record.matched, end = longest_match(tokens, len(_PRIOR))
        # A repeat that runs into the text's end is a loop, and so starts over.
        record.guess = list(islice(cycle(tokens[end : end + LONGEST_DRAFT]), LONGEST_DRAFT))
        return [record.rates[kind] for kind in record.kinds()]

    def guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._records[sequence].guess[:n] for sequence, n in counts.items()}

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)


def longest_match(tokens: "array[int]", most: int) -> tuple[int, int]:
    """How many of the last tokens, up to `most`, came before; and where they last ended.

    One vectorized scan takes microseconds, so there is no index to build or to keep.
    """
    text = np.array(tokens)
    lasts = np.flatnonzero(text[:-1] == text[-1])
    matched, end = 0, len(text)
    while len(lasts):
        matched, end = matched + 1, int(lasts[-1]) + 1
        if matched == most:
            break
        lasts = lasts[lasts >= matched]
        lasts = lasts[text[lasts - matched] == text[-1 - matched]]
    return matched, end
