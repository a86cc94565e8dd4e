"""Keeping a sequence inside a grammar, with llguidance."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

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

    def allowed(self, vocabulary: int) -> NDArray[Any]:
        """[vocabulary] booleans. The job's stop tokens are allowed where the grammar may end."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)
        allowed[[token for token in self._ends if token < vocabulary]] = False
        allowed[list(self._stops)] = self._matcher.is_accepting()
        return allowed

    def fork(self) -> "Grammar":
        """A copy that advances on its own. Not every grammar can roll back."""
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
