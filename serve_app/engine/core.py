"""The engine: each step schedules a batch, runs the model on it and samples."""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from serve_app.engine.batch import Batch, Chunk
from serve_app.engine.pacing import Pacer
from serve_app.engine.runner import Runner
from serve_app.engine.sampling import SampleRow
from serve_app.engine.scheduler import Schedule, Scheduler
from serve_app.engine.self_test import ModelFailedError, run_self_test
from serve_app.engine.sequence import Sequence
from serve_app.engine.speculation import Drafts, Speculator
from serve_app.errors import GenerationError, RequestError, context_overflow, first_line
from serve_app.types import Job

if TYPE_CHECKING:  # the engine also runs where llguidance is not installed
    from serve_app.engine.grammar import Grammar

logger = logging.getLogger(__name__)


class Engine:
    """Continuous batching of jobs on one runner.

    Only one thread may use it. Results collect in each sequence until its `report` is called.
    """

    def __init__(
        self,
        runner: Runner,
        max_batch: int,
        speculator: Speculator | None = None,  # only for a cache that can undo a step
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.runner = runner
        self.speculator = speculator
        self.scheduler = Scheduler(runner, max_batch)
        self.max_context = self.scheduler.max_context
        self.num_draft_tokens = 0  # since the start
        self.num_accepted_tokens = 0
        self._pacer = Pacer(clock)
        self._token_limit = sys.maxsize  # for a step; lowered when memory runs out

    @property
    def idle(self) -> bool:
        return not self.scheduler.running and not self.scheduler.waiting

    def add(self, job: Job, grammar: "Grammar | None" = None) -> Sequence:
        if self.idle:
            self._token_limit = sys.maxsize
        sequence = Sequence(job, self.max_context, grammar)
        shortest_answer = 1 if job.task == "generate" else 0
        if not job.prompt:
            sequence.progress.error = RequestError("The prompt has no tokens.", "prompt")
        elif len(job.prompt) + shortest_answer > self.max_context:
            sequence.progress.error = context_overflow(self.max_context, len(job.prompt), "prompt")
        elif grammar and grammar.error:
            sequence.progress.error = grammar.error
        elif sequence.is_full and not sequence.has_prompt_to_score:
            sequence.progress.finish_reason = "length"
        else:
            try:
                self.scheduler.add(sequence)
            except RequestError as error:
                sequence.progress.error = error
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.drafter.forget(sequence)

    def step(self) -> None:
        """Raises ModelFailedError, after which the engine is of no more use."""
        budget = min(self.runner.max_step_tokens, self._token_limit)
        schedule = self.scheduler.schedule(budget, self._pacer.long_prompt_budget)
        if not schedule:
            return
        drafts = self._draft(schedule, budget - len(schedule))
        tokens = sum(len(chunk.tokens) for chunk in schedule.values())
        decoding = sum(sequence.is_decoding for sequence in schedule)
        try:
            with self._pacer.timing(decoding, tokens - decoding):
                if self.runner.cache_spec.can_retry_step:
                    self._run(schedule, drafts)
                else:  # no chunk can be retried, so no failure may touch a second one
                    for sequence, chunk in schedule.items():
                        self._run({sequence: chunk}, {})
        except MemoryError as error:
            logger.warning("A step ran out of memory: %s", first_line(error))
        else:
            return
        # Outside the handler, whose traceback keeps the step's memory alive.
        self._back_off(tokens + sum(map(len, drafts.values())))

    def self_test(self) -> None:
        """Raises ModelFailedError unless the model computes a job that nothing is wrong with."""
        allocation = self.scheduler.pool.acquire(1)
        if allocation is None:
            return
        try:
            self._run_self_test(allocation.blocks[0])
        except Exception as error:
            others_hold_memory = isinstance(error, MemoryError) and self.scheduler.running
            if not others_hold_memory:
                raise ModelFailedError(first_line(error)) from error
        finally:
            self.scheduler.pool.release(allocation.blocks)

    def _run_self_test(self, block: int) -> None:
        run_self_test(self.runner, block)

    def _draft(self, schedule: Schedule, room: int) -> Drafts:
        # More rows cost too much beside a prompt, and where memory has run out.
        short_of_memory = self._token_limit < self.runner.max_step_tokens
        has_prompt = not all(sequence.is_decoding for sequence in schedule)
        if not self.speculator or short_of_memory or has_prompt:
            return {}
        try:
            drafts = self.speculator.draft(list(schedule), room)
        except Exception:
            logger.exception("Drafting failed, so this step goes without")
            return {}
        for sequence, forks in drafts.items():
            del forks[self.scheduler.reserve(sequence, len(forks)) :]
        return drafts

    def _run(self, schedule: Schedule, drafts: Drafts) -> None:
        """Compute a schedule. If that fails, compute its halves, until the culprit is alone."""
        try:
            rows = self._compute(schedule, drafts)
        except MemoryError:
            raise
        except Exception as error:
            if len(schedule) == 1 and not drafts:
                [culprit] = schedule
                self._fail(culprit, "The model failed on this request.", error)
                return
            logger.warning("A batch of %d failed, and is retried: %r", len(schedule), error)
        else:
            for sequence, chunk in schedule.items():
                try:
                    self._accept(sequence, chunk, rows[sequence])
                except ModelFailedError:
                    raise
                except Exception as error:
                    self._fail(sequence, "The model failed on this request.", error)
            return
        items = list(schedule.items())
        middle = len(items) // 2
        for half in (items[:middle], items[middle:]):
            if half:
                self._run(dict(half), {})

    def _compute(self, schedule: Schedule, drafts: Drafts) -> dict[Sequence, list[SampleRow]]:
        chunks: list[Chunk] = []
        all_rows: list[SampleRow] = []
        rows: dict[Sequence, list[SampleRow]] = {}
        for sequence, chunk in schedule.items():
            forks = drafts.get(sequence, [])
            rows[sequence] = _sample_rows(sequence, chunk.num_logits, forks, len(all_rows))
            all_rows += rows[sequence]
            chunks.append(_with_draft(chunk, forks) if forks else chunk)
        logits = self.runner.forward(Batch.pack(chunks, self.runner.adapter_names))
        if all_rows:
            self.runner.sampler.sample(logits, all_rows)
        return rows

    def _accept(self, sequence: Sequence, chunk: Chunk, rows: list[SampleRow]) -> None:
        """Record a sequence's rows, up to the first that follows a wrong draft token."""
        draft_rows = rows[chunk.num_logits :]
        for row in rows[: chunk.num_logits]:
            self._record(sequence, row)
        accepted = 0
        for row in draft_rows:
            if sequence.progress.is_last or row.sequence.tokens[-1] != sequence.tokens[-1]:
                break
            accepted += 1
            self._record(sequence, row)
        self.num_draft_tokens += len(draft_rows)
        self.num_accepted_tokens += accepted
        if sequence.progress.error:  # its blocks may hold NaN, and so are not published
            self.cancel(sequence)
            return
        # Rejected draft tokens lie beyond the computed ones, where nothing reads or publishes them.
        self.scheduler.advance(sequence, len(chunk.tokens) + accepted)
        if sequence.progress.is_last:
            self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        self.cancel(sequence)
        # Only now, or a sequence that can never fit would be retried for ever.
        self._token_limit = min(sys.maxsize, 2 * self._token_limit)

    def _record(self, sequence: Sequence, row: SampleRow) -> None:
        scores = [row.score] if row.score else []
        grammar = row.sequence.grammar
        scores_prompt = sequence.has_prompt_to_score
        sequence.next_logits_position += 1
        if scores_prompt:
            sequence.progress.prompt_scores += scores
        elif sequence.is_full:
            sequence.progress.finish_reason = "length"
        elif row.token is not None:
            sequence.progress.scores += scores
            sequence.append(row.token)
        elif grammar and grammar.error:
            sequence.progress.error = grammar.error
        else:
            self._fail(sequence, "The model's logits allow no token.")

    def _fail(self, sequence: Sequence, message: str, cause: Exception | None = None) -> None:
        """Blame a sequence, unless the model fails without it too."""
        self.cancel(sequence)
        self.self_test()
        logger.error(message, exc_info=cause)
        sequence.progress.error = GenerationError(message)

    def _back_off(self, tokens: int) -> None:
        """Preempt, and halve the next steps. What fails alone, in its least step, is not served."""
        running = self.scheduler.running
        # A picture, or an encoder's oldest text, goes whole, and may have stretched the step.
        tokens = min(tokens, self._token_limit)
        cannot_shrink = tokens == 1 or not self.runner.cache_spec.causal
        if cannot_shrink and len(running) == 1:
            self._fail(running[0], "The model ran out of memory.")
            self._token_limit = sys.maxsize
            return
        self._token_limit = max(1, tokens // 2)
        if not self.runner.cache_spec.can_retry_step:
            while running:  # any of their caches may be half-written
                self.scheduler.preempt(running[-1])
        elif len(running) > 1:
            self.scheduler.preempt(running[-1])


def _with_draft(chunk: Chunk, forks: list[Sequence]) -> Chunk:
    return replace(chunk, tokens=forks[-1].tokens[chunk.start :], num_logits=1 + len(forks))


def _sample_rows(
    sequence: Sequence, count: int, forks: list[Sequence], first_index: int
) -> list[SampleRow]:
    """One for each row of logits: it scores a token that is known, or gives a new one."""
    rows = []
    top_logprobs = sequence.sampling.logprobs
    for offset in range(count):
        index = first_index + offset
        predicted = sequence.next_logits_position + offset + 1  # the position that the row is about
        if predicted < len(sequence.tokens):
            rows.append(SampleRow(index, sequence, sequence.tokens[predicted], top_logprobs or 0))
        elif predicted < sequence.max_length:
            rows.append(SampleRow(index, sequence, top_logprobs=top_logprobs))
        else:  # there is no room for a token, so nothing is asked of this row
            rows.append(SampleRow(index, sequence, token=0))
    for index, fork in enumerate(forks, first_index + count):
        rows.append(SampleRow(index, fork, top_logprobs=top_logprobs))
    return rows
