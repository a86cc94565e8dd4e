"""One job's state inside the engine."""

import copy
import hashlib
from array import array
from typing import TYPE_CHECKING, Any

from serve_app.types import Job, Progress

if TYPE_CHECKING:  # the engine also runs where llguidance is not installed
    from serve_app.engine.grammar import Grammar


class Sequence:
    def __init__(self, job: Job, max_context: int, grammar: "Grammar | None" = None) -> None:
        self.job, self.sampling, self.grammar = job, job.sampling, grammar
        self.runner_state: dict[str, Any] = {}
        self.tokens = array("i", [*job.prompt, *job.generated])
        self.prompt_length = len(job.prompt)
        wanted = max_context if job.sampling.max_tokens is None else job.sampling.max_tokens
        self.max_length = min(max_context, self.prompt_length + wanted)
        self.stop_tokens = frozenset(job.sampling.stop_token_ids)
        self.blocks: list[int] = []
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.reusable = 0  # tokens found in the prefix cache, while waiting or when last admitted
        self.arrival = 0  # its place among the scheduler's sequences
        self.cached_tokens: int | None = None  # of the prompt, when first admitted
        # The first position whose logits nobody has seen yet.
        scoring = job.sampling.score_prompt and not job.generated
        self.unread = 0 if scoring else len(self.tokens) - 1
        self.progress = Progress()  # not yet reported
        self.failure: Exception | None = None  # the cause of an error that clients are not told
        self._digests: list[bytes] = []
        self._salt = repr((job.adapter, job.tenant)).encode()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        """How many tokens must be computed before it can have a new one."""
        return len(self.tokens) - max(self.computed, self.reusable)

    @property
    def streaming(self) -> bool:
        """Whether its answer is under way, and one more row gives its next token."""
        return self.computed == len(self.tokens) - 1 >= self.prompt_length

    def digest(self, index: int, block_size: int) -> bytes:
        """Names the tokens up to the end of block `index`."""
        while len(self._digests) <= index:
            start = len(self._digests) * block_size
            before = self._digests[-1] if self._digests else self._salt
            block = self.tokens[start : start + block_size].tobytes()
            self._digests.append(hashlib.sha256(before + block).digest())
        return self._digests[index]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.progress.tokens.append(token)
        if self.grammar and token not in self.stop_tokens:
            self.grammar.advance(token)
            self.progress.error = self.grammar.error
        if token in self.stop_tokens or (self.grammar and self.grammar.complete):
            self.progress.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.progress.finish_reason = "length"

    def supposing(self, token: int) -> "Sequence | None":
        """A copy for the sampler, with `token` next. None if nothing could follow that."""
        future = copy.copy(self)
        future.tokens, future.progress = self.tokens[:], Progress()
        future.grammar = self.grammar and self.grammar.fork()
        future.append(token)
        return None if future.progress.is_last else future

    def report(self) -> Progress:
        progress, self.progress = self.progress, Progress()
        progress.cached_tokens = self.cached_tokens or 0
        return progress
