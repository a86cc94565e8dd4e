"""Keeping a sequence inside a grammar, with llguidance."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.errors import RequestError
from serve_app.types import Job


class Grammar:
    """Compiling can be slow, so make it on another thread than the engine's."""

    def __init__(self, tokenizer: LLTokenizer, job: Job) -> None:
        self._matcher = LLMatcher(tokenizer, job.grammar or "", log_level=0)
        self._ends: Sequence[int] = tokenizer.eos_tokens
        self._stops = job.sampling.stop_token_ids
        self._matcher.consume_tokens(list(job.generated))

    @property
    def error(self) -> RequestError | None:
        if not self._matcher.is_error():
            return None
        reason = self._matcher.get_error().partition("\n")[0][:300]
        return RequestError(f"The answer cannot follow its schema or grammar: {reason}")

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""
        return self._matcher.is_stopped()

    def allowed_bits(self, vocabulary: int) -> NDArray[np.int32]:
        """A bit a token, lowest first. Stop tokens are allowed where the grammar may end."""
        size = 4 * ceil_div(vocabulary, 32)
        bits = bytearray(self._matcher.compute_bitmask()[:size].ljust(size, b"\0"))
        for token in self._ends:
            _set_bit(bits, token, False)
        may_end = self._matcher.is_accepting()
        for token in self._stops:
            _set_bit(bits, token, may_end)
        return np.frombuffer(bits, np.int32)

    def allowed(self, vocabulary: int) -> NDArray[Any]:
        """The same, as [vocabulary] booleans."""
        bits = self.allowed_bits(vocabulary).view(np.uint8)
        return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)

    def fork(self) -> "Grammar":
        """A copy that advances on its own. Not every grammar can roll back."""
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


def _set_bit(bits: bytearray, token: int, is_allowed: bool) -> None:
    index, place = divmod(token, 8)
    if index < len(bits):
        bits[index] = bits[index] & ~(1 << place) | is_allowed << place
