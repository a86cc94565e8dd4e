"""Drafting by lookup: a text goes on as it, or an earlier answer, did after the same tokens."""

from array import array
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import cycle, islice
from weakref import WeakSet

import numpy as np

from serve_app.engine.past_answers import Guess, HitRate, PastAnswers
from serve_app.engine.sequence import Sequence
from serve_app.engine.speculation import MAX_DRAFT_TOKENS

# How often the next token repeats too after a match of 1, 2, 3, ... tokens, in a new sequence.
_PRIOR = (0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85)
_LEARNING_RATE = 0.1
_SURE_ENOUGH = 0.7  # a repeat that is this likely is not compared with earlier answers
_MOST_RECALLED_TOKENS = 4
_MOST_TENANTS = 64


@dataclass
class _Lookup:
    """A sequence's hit rates by length of match, and its last drafts, the likeliest first."""

    rates: list[HitRate] = field(
        default_factory=lambda: [HitRate(prior, _LEARNING_RATE) for prior in _PRIOR]
    )
    draft_start: int = 0
    drafts: list[list[Guess]] = field(default_factory=list)

    def repeat(self, tokens: "array[int]") -> list[Guess]:
        """What followed the longest ending that came before."""
        length, end = longest_match(tokens, len(_PRIOR))
        # A repeat that runs into the text's end is a loop, and so starts over.
        following = islice(cycle(tokens[end : end + MAX_DRAFT_TOKENS]), MAX_DRAFT_TOKENS)
        # Each token that is right makes the match longer.
        return [
            Guess(token, self.rates[min(matched, len(_PRIOR)) - 1])
            for matched, token in enumerate(following, length)
        ]

    def learn(self, tokens: "array[int]") -> None:
        """Also from drafts that no step verified, so that backing off is not for ever."""
        for draft in self.drafts:
            for guess, true in zip(draft, tokens[self.draft_start :], strict=False):
                guess.rate.learn(guess.token == true)
                if guess.token != true:
                    break


class NgramDrafter:
    """A drafter that copies, and so needs no model.

    If it `recalls`, it copies from earlier answers too. Those of each tenant are kept apart, or
    one's speed would tell what another was told.
    """

    cost = 0.0

    def __init__(self, recalls: bool = False) -> None:
        self._recalls = recalls
        self._lookups: dict[Sequence, _Lookup] = {}
        self._past_answers = lru_cache(_MOST_TENANTS)(lambda tenant, adapter: PastAnswers())
        self._remembered: WeakSet[Sequence] = WeakSet()

    def acceptance_rates(self, sequence: Sequence) -> list[float]:
        tokens = sequence.tokens
        if sequence not in self._lookups:
            self._lookups[sequence] = _Lookup()
        lookup = self._lookups[sequence]
        lookup.learn(tokens)
        lookup.draft_start = len(tokens)
        lookup.drafts = [lookup.repeat(tokens)]
        if self._recalls and _first_rate(lookup.drafts[0]) < _SURE_ENOUGH:
            is_greedy = sequence.sampling.temperature == 0
            past = self._past_of(sequence)
            lookup.drafts.append(past.guesses(tokens, _MOST_RECALLED_TOKENS, is_greedy))
            lookup.drafts.sort(key=_first_rate, reverse=True)
        return [guess.rate.value for guess in lookup.drafts[0]]

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {
            sequence: [guess.token for guess in self._lookups[sequence].drafts[0][:count]]
            for sequence, count in counts.items()
        }

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        if self._recalls and sequence.num_generated_tokens and sequence not in self._remembered:
            self._remembered.add(sequence)
            self._past_of(sequence).add(sequence.tokens[sequence.num_prompt_tokens :])

    def _past_of(self, sequence: Sequence) -> PastAnswers:
        return self._past_answers(sequence.job.tenant, sequence.job.adapter)


def _first_rate(draft: list[Guess]) -> float:
    return draft[0].rate.value if draft else 0.0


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
