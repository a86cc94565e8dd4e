"""Drafting by prompt lookup: a text goes on as it did the last time that it ended the same way."""

from array import array
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from serve_app.engine.sequence import Sequence
from serve_app.engine.speculation import MAX_DRAFT_TOKENS

# How often the next token repeats too after a match of 1, 2, 3, ... tokens, in a new sequence.
_PRIOR = (0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85)
_LEARNING_RATE = 0.1


@dataclass
class _Lookup:
    """A sequence's acceptance rates by length of match, and its last draft."""

    rates: list[float] = field(default_factory=lambda: list(_PRIOR))
    draft_start: int = 0
    match_length: int = 0
    draft_tokens: list[int] = field(default_factory=list)

    def rate_indices(self) -> list[int]:
        """Each draft token's index in `rates`. One that is right makes the match longer."""
        lengths = range(self.match_length, self.match_length + len(self.draft_tokens))
        return [min(length, len(_PRIOR)) - 1 for length in lengths]

    def learn(self, tokens: "array[int]") -> None:
        """Also from a draft that no step verified, so that backing off is not for ever."""
        pairs = zip(self.draft_tokens, tokens[self.draft_start :], strict=False)
        for index, (drafted, true) in zip(self.rate_indices(), pairs, strict=False):
            self.rates[index] += _LEARNING_RATE * ((drafted == true) - self.rates[index])
            if drafted != true:
                break


class NgramDrafter:
    """A drafter that copies from earlier in the sequence, and so needs no model."""

    cost = 0.0

    def __init__(self) -> None:
        self._lookups: dict[Sequence, _Lookup] = {}

    def acceptance_rates(self, sequence: Sequence) -> list[float]:
        tokens = sequence.tokens
        lookup = self._lookups.setdefault(sequence, _Lookup())
        lookup.learn(tokens)
        lookup.draft_start = len(tokens)
        lookup.match_length, end = longest_match(tokens, len(_PRIOR))
        # A repeat that runs into the text's end is a loop, and so starts over.
        following = cycle(tokens[end : end + MAX_DRAFT_TOKENS])
        lookup.draft_tokens = list(islice(following, MAX_DRAFT_TOKENS))
        return [lookup.rates[index] for index in lookup.rate_indices()]

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {
            sequence: self._lookups[sequence].draft_tokens[:count]
            for sequence, count in counts.items()
        }

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)


def longest_match(tokens: "array[int]", max_length: int) -> tuple[int, int]:
    """How many of the last tokens came before, and where they last ended.

    One vectorized scan takes microseconds, so there is no index to build or to keep.
    """
    text = np.array(tokens)
    lasts = np.flatnonzero(text[:-1] == text[-1])  # each match's last position
    length = 0
    end = len(text)
    while len(lasts):
        length += 1
        end = int(lasts[-1]) + 1
        if length == max_length:
            break
        lasts = lasts[lasts >= length]
        lasts = lasts[text[lasts - length] == text[-1 - length]]
    return length, end
