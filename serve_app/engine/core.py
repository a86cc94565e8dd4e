"""The engine: each step schedules a batch, runs the model on it and samples."""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from serve_app.engine.blocks import BlockPool
from serve_app.engine.pacing import Pacer
from serve_app.engine.runner import Chunk, Runner
from serve_app.engine.sampler import LogitsReader, Reading
from serve_app.engine.scheduler import Plan, Scheduler
from serve_app.engine.sequence import Sequence
from serve_app.engine.speculation import Drafts, Speculator
from serve_app.errors import GenerationError, RequestError, context_overflow, first_line
from serve_app.types import Job

if TYPE_CHECKING:  # the engine also runs where llguidance is not installed
    from serve_app.engine.grammar import Grammar

logger = logging.getLogger(__name__)


class Engine:
    """For one thread. Results collect in each sequence until its `report` is called."""

    def __init__(
        self,
        runner: Runner,
        sampler: LogitsReader,
        max_batch: int,
        speculator: Speculator | None = None,  # only for a runner that shares blocks
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.runner, self.sampler, self.speculator = runner, sampler, speculator
        self.drafted = self.accepted = 0  # tokens, since the start
        self._pacer = Pacer(clock)
        pool = BlockPool(runner.block_count)
        self.scheduler = Scheduler(pool, runner.block_size, max_batch, runner.shares_blocks)
        self.max_context = min(runner.max_context, runner.block_count * runner.block_size)
        self._token_limit = sys.maxsize  # for a step; lowered when memory runs out

    @property
    def idle(self) -> bool:
        return not self.scheduler.running and not self.scheduler.waiting

    def add(self, job: Job, grammar: "Grammar | None" = None) -> Sequence:
        if self.idle:
            self._token_limit = sys.maxsize
        sequence = Sequence(job, self.max_context, grammar)
        length = sequence.prompt_length
        if not length:
            sequence.progress.error = RequestError("The prompt has no tokens.", "prompt")
        elif length + (job.sampling.max_tokens != 0) > self.max_context:
            sequence.progress.error = context_overflow(self.max_context, length, "prompt")
        elif grammar and grammar.error:
            sequence.progress.error = grammar.error
        elif sequence.unread >= len(sequence.tokens) - 1 >= sequence.max_length - 1:
            sequence.progress.finish_reason = "length"  # nothing to score, nothing to generate
        else:
            self.scheduler.add(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.drafter.forget(sequence)

    def step(self) -> None:
        budget = min(self.runner.max_step_tokens, self._token_limit)
        plan = self.scheduler.plan(budget, self._pacer.allowance)
        if not plan:
            return
        drafts = self._draft(plan, budget - len(plan))
        tokens = sum(len(chunk.tokens) for chunk in plan.values())
        streams = sum(sequence.streaming for sequence in plan)
        try:
            with self._pacer.timing(streams, tokens - streams):
                if self.runner.shares_blocks:
                    self._run(plan, drafts)
                else:  # such a runner cannot repeat a chunk, so no failure may touch a second one
                    for sequence, chunk in plan.items():
                        self._run({sequence: chunk}, {})
        except MemoryError as error:
            logger.warning("A step ran out of memory: %s", first_line(error))
            self._back_off(tokens + sum(map(len, drafts.values())))

    def _draft(self, plan: Plan, room: int) -> Drafts:
        # Rows are dear beside a prompt, and where memory has run out.
        short_of_memory = self._token_limit < self.runner.max_step_tokens
        if not self.speculator or short_of_memory or not all(s.streaming for s in plan):
            return {}
        try:
            drafts = self.speculator.draft(list(plan), room)
        except Exception:
            logger.exception("Drafting failed, so this step goes without")
            return {}
        return {s: draft[: self.scheduler.reserve(s, len(draft))] for s, draft in drafts.items()}

    def _run(self, plan: Plan, drafts: Drafts) -> None:
        """Compute a plan. If that fails, compute its halves, until the culprit is alone."""
        chunks: list[Chunk] = []
        readings: list[Reading] = []
        own: dict[Sequence, list[Reading]] = {}
        for sequence, chunk in plan.items():
            draft = drafts.get(sequence, [])
            own[sequence] = _readings(sequence, chunk.logits, draft, first_row=len(readings))
            readings += own[sequence]
            chunks.append(_extended(chunk, draft) if draft else chunk)
        try:
            logits = self.runner.forward(chunks)
            if readings:
                self.sampler.read(logits, readings)
        except MemoryError:
            raise
        except Exception as error:
            if len(plan) == 1 and not drafts:
                self._fail(next(iter(plan)), error)
                return
            logger.warning("A batch of %d failed, and is retried: %r", len(plan), error)
        else:
            for sequence, chunk in plan.items():
                try:
                    self._settle(sequence, len(chunk.tokens), own[sequence])
                except Exception as error:
                    self._fail(sequence, error)
            return
        items, middle = list(plan.items()), len(plan) // 2
        for half in filter(None, (items[:middle], items[middle:])):
            self._run(dict(half), {})

    def _settle(self, sequence: Sequence, computed: int, readings: list[Reading]) -> None:
        """Record a sequence's readings, up to the first that supposed a wrong token."""
        self.drafted += sum(reading.sequence is not sequence for reading in readings)
        for reading in readings:
            if reading.sequence is not sequence:
                if sequence.progress.is_last or reading.sequence.tokens[-1] != sequence.tokens[-1]:
                    break
                computed += 1
                self.accepted += 1
            _record(sequence, reading)
        # Rejected drafts lie beyond `computed`, where nothing reads or publishes them.
        self.scheduler.advance(sequence, computed)
        if sequence.progress.is_last:
            self.cancel(sequence)
            # Only now, or a sequence that can never fit would be retried for ever.
            self._token_limit = min(sys.maxsize, 2 * self._token_limit)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        logger.error("The model failed on a request", exc_info=error)
        sequence.failure = error
        sequence.progress.error = GenerationError("The model failed on this request.")
        self.cancel(sequence)

    def _back_off(self, tokens: int) -> None:
        """Preempt, and halve the next steps. What fails alone, with one token, cannot be served."""
        running = self.scheduler.running
        if tokens == len(running) == 1:
            running[0].progress.error = GenerationError("The model ran out of memory.")
            self.cancel(running[0])
            self._token_limit = sys.maxsize
            return
        self._token_limit = max(1, tokens // 2)
        # Writing to blocks again does no harm, but a runner's own caches are now half-way.
        for sequence in running[1:][-1:] if self.runner.shares_blocks else running[::-1]:
            self.scheduler.preempt(sequence)


def _extended(chunk: Chunk, draft: list[Sequence]) -> Chunk:
    return replace(chunk, tokens=draft[-1].tokens[chunk.start :], logits=1 + len(draft))


def _readings(
    sequence: Sequence, count: int, draft: list[Sequence], first_row: int
) -> list[Reading]:
    """One for each row of logits: it scores a token that is known, or gives a new one."""
    readings = []
    tokens, alternatives = sequence.tokens, sequence.sampling.logprobs
    positions = range(sequence.unread + 1, sequence.unread + 1 + count)
    for row, position in enumerate(positions, first_row):
        if position < len(tokens):
            readings.append(Reading(row, sequence, tokens[position], alternatives or 0))
        elif position < sequence.max_length:
            readings.append(Reading(row, sequence, None, alternatives))
        else:  # there is no room for a token, so nothing is asked of this row
            readings.append(Reading(row, sequence, 0, None))
    for row, future in enumerate(draft, first_row + count):
        readings.append(Reading(row, future, None, alternatives))
    return readings


def _record(sequence: Sequence, reading: Reading) -> None:
    scores, grammar = [reading.score] if reading.score else [], reading.sequence.grammar
    sequence.unread += 1
    if sequence.unread < len(sequence.tokens):
        sequence.progress.prompt_scores += scores
    elif len(sequence.tokens) >= sequence.max_length:
        sequence.progress.finish_reason = "length"
    elif reading.token is None:
        failure = GenerationError("The model's logits allow no token.")
        sequence.progress.error = (grammar and grammar.error) or failure
    else:
        sequence.progress.scores += scores
        sequence.append(reading.token)
