"""What a model has said before, as a source of drafts: it goes on as it most often did."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_KEPT_TOKENS = 1 << 16
_LONGEST_MATCH = 3  # longer ones foretell no better
_COUNTED_MATCHES = 64  # the newest
_BETWEEN_ANSWERS = -1
_LEARNING_RATE = 0.05
_LEAST_CHANCE = 0.3  # of a draft so far, for one more token to be worth looking up


@dataclass
class HitRate:
    """How often guesses of one kind have been right lately."""

    value: float
    learning_rate: float

    def learn(self, was_right: bool) -> None:
        self.value += self.learning_rate * (was_right - self.value)


class Guess(NamedTuple):
    token: int
    rate: HitRate  # if the guesses before it are right


class PastAnswers:
    """The newest answers of one tenant, end to end."""

    def __init__(self) -> None:
        self._text = np.full(_LONGEST_MATCH, _BETWEEN_ANSWERS, np.int32)
        self._rates: dict[Hashable, HitRate] = {}

    def add(self, answer: Sequence[int]) -> None:
        parts = self._text, np.array(answer, np.int32), np.array([_BETWEEN_ANSWERS], np.int32)
        self._text = np.concatenate(parts)[-_KEPT_TOKENS:]

    def guesses(self, tokens: Sequence[int], most: int, is_greedy: bool) -> list[Guess]:
        """The next tokens, for as long as all of them together are likely enough."""
        ending = list(tokens[-_LONGEST_MATCH:])
        guesses: list[Guess] = []
        chance = 1.0
        while len(guesses) < most and chance > _LEAST_CHANCE:
            guess = self._guess(ending, is_greedy)
            if guess is None:
                break
            guesses.append(guess)
            chance *= guess.rate.value
            ending = [*ending, guess.token][-_LONGEST_MATCH:]
        return guesses

    def _guess(self, ending: list[int], is_greedy: bool) -> Guess | None:
        """The commonest token after the longest part of `ending` that came before."""
        text = self._text
        places = np.flatnonzero(text[_LONGEST_MATCH:-1] == ending[-1]) + _LONGEST_MATCH
        if not len(places):
            return None
        length = 1
        while length < len(ending):
            longer = places[text[places - length] == ending[-1 - length]]
            if not len(longer):
                break
            places = longer
            length += 1
        followers = Counter(text[places[-_COUNTED_MATCHES:] + 1].tolist())
        [(token, count)] = followers.most_common(1)
        if token == _BETWEEN_ANSWERS:
            return None
        seen = followers.total()
        kind = is_greedy, length, int(math.log2(seen)), round(4 * count / seen)
        if kind not in self._rates:
            self._rates[kind] = HitRate(count / (seen + 2), _LEARNING_RATE)
        return Guess(token, self._rates[kind])
