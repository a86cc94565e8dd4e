"""One job's state inside the engine."""

import copy
import hashlib
import itertools
from array import array
from typing import TYPE_CHECKING

from serve_app.engine.batch import NOT_ADMITTED
from serve_app.engine.draws import draw_record
from serve_app.engine.pictures import Picture
from serve_app.types import Job, Progress

if TYPE_CHECKING:  # the engine also runs where llguidance is not installed
    from serve_app.engine.grammar import Grammar

_serials = itertools.count()


class Sequence:
    """A job's tokens so far, the KV blocks that hold them, and what it has yet to report."""

    def __init__(self, job: Job, max_context: int, grammar: "Grammar | None" = None) -> None:
        self.job = job
        self.sampling = job.sampling
        self.grammar = grammar
        self.id = 0  # set by the scheduler; a lower one arrived earlier
        self.serial = next(_serials)  # no other sequence or fork has the same
        self.tokens = array("i", [*job.prompt, *job.generated])
        self.num_prompt_tokens = len(job.prompt)
        max_tokens = job.sampling.max_tokens if job.task == "generate" else 0
        wanted_length = max_context if max_tokens is None else len(job.prompt) + max_tokens
        self.max_length = min(max_context, wanted_length)
        self.stop_tokens = frozenset(job.sampling.stop_token_ids)
        self.draw_record = draw_record(job.sampling)
        params = job.sampling
        self.has_penalties = bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )
        self.is_constrained = bool(grammar or params.logit_bias or params.min_tokens)
        self.admission = NOT_ADMITTED  # see `Batch.admissions`
        self.table_row = 0  # while it is admitted; see `tables.SequenceTables`
        self.blocks: list[int] = []
        self.window_blocks: list[int] = []  # see `windows.WindowPool`
        self.num_computed_tokens = 0  # those whose keys and values are in `blocks`
        # Where its next step starts. That is further on only while a step is in flight, and past
        # its tokens if that step samples one, in this row of its logits.
        self.next_position = 0
        self.sample_row = 0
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
        """How many must still be launched before it can have a new one."""
        return len(self.tokens) - max(self.next_position, self.num_prefix_tokens)

    @property
    def is_in_flight(self) -> bool:
        return self.next_position > self.num_computed_tokens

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
            if self.pictures:
                block += b"".join(p.digest for p in self.pictures_in(start, start + block_size))
            self._digests.append(hashlib.sha256(before + block).digest())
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
        elif len(self.tokens) >= self.max_length:
            self.progress.finish_reason = "length"

    def fork(self, draft_token: int) -> "Sequence | None":
        """A copy for the sampler, with `draft_token` next. None if nothing could follow that."""
        fork = copy.copy(self)
        fork.serial = next(_serials)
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
