"""One job's state inside the engine."""

import copy
import hashlib
from array import array
from typing import TYPE_CHECKING

from serve_app.engine.pictures import Picture
from serve_app.types import Job, Progress

if TYPE_CHECKING:  # the engine also runs where llguidance is not installed
    from serve_app.engine.grammar import Grammar


class Sequence:
    """A job's tokens so far, the KV blocks that hold them, and what it has yet to report."""

    def __init__(self, job: Job, max_context: int, grammar: "Grammar | None" = None) -> None:
        self.job = job
        self.sampling = job.sampling
        self.grammar = grammar
        self.id = 0  # set by the scheduler; a lower one arrived earlier
        self.tokens = array("i", [*job.prompt, *job.generated])
        self.num_prompt_tokens = len(job.prompt)
        max_tokens = job.sampling.max_tokens if job.task == "generate" else 0
        wanted_length = max_context if max_tokens is None else len(job.prompt) + max_tokens
        self.max_length = min(max_context, wanted_length)
        self.stop_tokens = frozenset(job.sampling.stop_token_ids)
        self.blocks: list[int] = []
        self.window_blocks: list[int] = []  # see `windows.WindowPool`
        self.num_computed_tokens = 0  # those whose keys and values are in `blocks`
        self.num_prefix_tokens = 0  # found in the prefix cache, while waiting or when last admitted
        self.num_cached_tokens: int | None = None  # of the prompt, when first admitted
        scores_prompt = job.sampling.score_prompt and not job.generated
        # The first position whose logits are still needed.
        self.next_logits_position = 0 if scores_prompt else len(self.tokens) - 1
        self.progress = Progress()  # not yet reported
        self.pictures: list[Picture] = []  # set by the scheduler
        self.long_rope = False  # see `CacheSpec.short_context`
        self._digests: list[bytes] = []
        self._salt = repr((job.adapter, job.tenant)).encode()

    @property
    def num_generated_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def num_pending_tokens(self) -> int:
        """How many must be computed before it can have a new one."""
        return len(self.tokens) - max(self.num_computed_tokens, self.num_prefix_tokens)

    @property
    def is_decoding(self) -> bool:
        """Whether its answer is under way, and one more row gives its next token."""
        return self.num_generated_tokens > 0 and self.num_computed_tokens == len(self.tokens) - 1

    @property
    def is_full(self) -> bool:
        return len(self.tokens) >= self.max_length

    @property
    def has_prompt_to_score(self) -> bool:
        return self.next_logits_position < len(self.tokens) - 1

    def digest(self, index: int, block_size: int) -> bytes:
        """Names the tokens and the pictures up to the end of block `index`."""
        while len(self._digests) <= index:
            start = len(self._digests) * block_size
            before = self._digests[-1] if self._digests else self._salt
            block = self.tokens[start : start + block_size].tobytes()
            seen = b"".join(p.digest for p in self.pictures_in(start, start + block_size))
            self._digests.append(hashlib.sha256(before + block + seen).digest())
        return self._digests[index]

    def pictures_in(self, start: int, end: int) -> list[Picture]:
        return [picture for picture in self.pictures if picture.start < end and start < picture.end]

    def switch_to_long_rope(self) -> None:
        """From now on its blocks differ from those of a shorter sequence with the same tokens."""
        self.long_rope = True
        self._salt += b"long"
        self._digests = []

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.progress.tokens.append(token)
        if self.grammar and token not in self.stop_tokens:
            self.grammar.advance(token)
            self.progress.error = self.grammar.error
        if token in self.stop_tokens or (self.grammar and self.grammar.complete):
            self.progress.finish_reason = "stop"
        elif self.is_full:
            self.progress.finish_reason = "length"

    def fork(self, draft_token: int) -> "Sequence | None":
        """A copy for the sampler, with `draft_token` next. None if nothing could follow that."""
        fork = copy.copy(self)
        fork.tokens = self.tokens[:]
        fork.progress = Progress()
        fork.grammar = self.grammar and self.grammar.fork()
        fork.append(draft_token)
        return None if fork.progress.is_last else fork

    def report(self) -> Progress:
        """Take what it has produced since the last report."""
        progress = self.progress
        progress.cached_tokens = self.num_cached_tokens or 0
        self.progress = Progress()
        return progress
