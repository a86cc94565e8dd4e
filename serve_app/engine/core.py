"""The engine: each step schedules a batch, runs the model on it and samples.

On a GPU, a step's forward pass is launched before the step before is collected, so that the device
never waits for the host. Its sampling is launched after, when penalties and grammars have that
step's tokens. Whatever fails in flight is computed again, one step at a time.
"""

import logging
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from serve_app.engine.batch import Chunk
from serve_app.engine.pacing import Pacer
from serve_app.engine.runner import Runner
from serve_app.engine.sampling import NO_TOKEN, OverlappingSampler, Samples
from serve_app.engine.schedule import Schedule
from serve_app.engine.scheduler import Scheduler
from serve_app.engine.self_test import ModelFailedError, run_self_test
from serve_app.engine.sequence import Sequence
from serve_app.engine.speculation import Drafts, Speculator
from serve_app.engine.step import Step, with_drafts
from serve_app.errors import GenerationError, RequestError, context_overflow, first_line
from serve_app.types import Job, Score

if TYPE_CHECKING:  # the engine also runs where llguidance is not installed
    from serve_app.engine.grammar import Grammar

logger = logging.getLogger(__name__)

_NO_SAMPLES = Samples([], {})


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
        self._in_flight: Step | None = None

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
        if not self.scheduler.running:
            self._in_flight = None

    def step(self) -> None:
        """Raises ModelFailedError, after which the engine is of no more use."""
        can_run_ahead = self.runner.can_overlap and self.scheduler.can_run_ahead
        if self._in_flight and not can_run_ahead:
            self._run_ahead(None)
            return
        schedule = self._schedule()
        if self._in_flight:
            # A draft needs the newest tokens, and is worth more than running ahead.
            must_wait = not schedule or self._would_draft(schedule)
            self._run_ahead(None if must_wait else schedule)
        elif schedule:
            drafts = self._draft(schedule)
            if can_run_ahead and not drafts:
                self._run_ahead(schedule)
            else:
                self._run_and_wait(schedule, drafts)

    def self_test(self) -> None:
        """Raises ModelFailedError unless the model computes a job that nothing is wrong with."""
        allocation = self.scheduler.pool.acquire(1)
        if allocation is None:
            return
        self._rewind()  # the test overwrites the logits of a step in flight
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

    @property
    def _budget(self) -> int:
        return min(self.runner.max_step_tokens, self._token_limit)

    def _schedule(self) -> Schedule:
        return self.scheduler.schedule(self._budget, self._pacer.long_prompt_budget)

    def _draft_room(self, schedule: Schedule) -> int:
        # More rows cost too much beside a prompt, and where memory has run out.
        short_of_memory = self._token_limit < self.runner.max_step_tokens
        return 0 if short_of_memory or schedule.chunks else self._budget - len(schedule)

    def _would_draft(self, schedule: Schedule) -> bool:
        """Judging by the tokens that have been collected."""
        room = self._draft_room(schedule)
        try:
            return bool(self.speculator and self.speculator.would_draft(schedule.decoding, room))
        except Exception:
            logger.exception("Drafting failed, so this step goes without")
            return False

    def _draft(self, schedule: Schedule) -> Drafts:
        if not self.speculator:
            return {}
        try:
            drafts = self.speculator.draft(schedule.decoding, self._draft_room(schedule))
        except Exception:
            logger.exception("Drafting failed, so this step goes without")
            return {}
        for sequence, forks in drafts.items():
            del forks[self.scheduler.reserve(sequence, len(forks)) :]
        return {sequence: forks for sequence, forks in drafts.items() if forks}

    def _run_ahead(self, schedule: Schedule | None) -> None:
        """Launch a step, if there is one, and collect the one that was in flight."""
        try:
            self._launch_and_collect(schedule)
        except ModelFailedError:
            raise
        except Exception as error:
            logger.warning("A step failed in flight, and is retried: %r", error)
        else:
            return
        self._rewind()
        if again := self._schedule():
            self._run_and_wait(again, {})

    def _launch_and_collect(self, schedule: Schedule | None) -> None:
        previous = self._in_flight
        pending = previous.pending if previous else None
        step = self._in_flight = Step(schedule, {}, self._pacer.clock()) if schedule else None
        if step:
            sampled = pending.on_device if pending else None
            batch = self.scheduler.tables.batch(step.schedule, self.runner.adapter_names, sampled)
            logits = self.runner.forward(batch)
            step.move_ahead()
        if previous:
            self._collect(previous, pending.wait() if pending else _NO_SAMPLES)
            self._pace(previous.schedule, previous.began)
        if step and self._in_flight:  # collecting may have left it without a purpose
            rows = step.sample_rows(step.gone())
            if rows.sequences:
                step.pending = cast(OverlappingSampler, self.runner.sampler).launch(logits, rows)

    def _rewind(self) -> None:
        self._in_flight = None
        self.scheduler.rewind()

    def _run_and_wait(self, schedule: Schedule, drafts: Drafts) -> None:
        began = self._pacer.clock()
        try:
            if self.runner.cache_spec.can_retry_step:
                self._run(schedule, drafts)
            else:  # no chunk can be retried, so no failure may touch a second one
                for index in range(len(schedule)):
                    self._run(schedule.part(index, index + 1), {})
        except MemoryError as error:
            logger.warning("A step ran out of memory: %s", first_line(error))
        else:
            self._pace(schedule, began)
            if self.speculator and not schedule.chunks:
                rows = len(schedule) + sum(map(len, drafts.values()))
                self.speculator.costs.learn(rows, self._pacer.clock() - began)
            return
        # Outside the handler, whose traceback keeps the step's memory alive.
        tokens = len(schedule.decoding) + schedule.num_chunk_tokens
        self._back_off(tokens + sum(map(len, drafts.values())))

    def _pace(self, schedule: Schedule, began: float) -> None:
        self._pacer.record(began, len(schedule.decoding), schedule.num_chunk_tokens)

    def _run(self, schedule: Schedule, drafts: Drafts) -> None:
        """Compute a schedule. If that fails, compute its halves, until the culprit is alone."""
        try:
            step = self._with_drafts(schedule, drafts)
            results = self._compute(step)
        except MemoryError:
            raise
        except Exception as error:
            if len(schedule) == 1 and not drafts:
                [culprit] = schedule.sequences
                self._fail(culprit, "The model failed on this request.", error)
                return
            logger.warning("A batch of %d failed, and is retried: %r", len(schedule), error)
        else:
            self._collect(step, results)
            return
        middle = len(schedule) // 2
        for half in (schedule.part(0, middle), schedule.part(middle, len(schedule))):
            if half:
                self._run(half, {})

    def _with_drafts(self, schedule: Schedule, drafts: Drafts) -> Step:
        if drafts:
            chunks = {sequence: self.scheduler.next_chunk(sequence, 1) for sequence in drafts}
            schedule = with_drafts(schedule, drafts, chunks)
        return Step(schedule, drafts, self._pacer.clock())

    def _compute(self, step: Step) -> Any:
        batch = self.scheduler.tables.batch(step.schedule, self.runner.adapter_names)
        logits = self.runner.forward(batch)
        rows = step.sample_rows(set())
        return self.runner.sampler.sample(logits, rows) if rows.sequences else _NO_SAMPLES

    def _collect(self, step: Step, results: Any) -> None:
        """Give each sequence its results. An error in that fails only the one sequence."""
        gone = step.gone()
        for row, sequence in enumerate(step.schedule.decoding):
            if sequence not in gone:
                try:
                    self._accept_token(sequence, results.tokens[row], results.scores.get(row))
                    self._advance(sequence, 1)
                except ModelFailedError:
                    raise
                except Exception as error:
                    self._fail(sequence, "The model failed on this request.", error)
        for sequence, chunk, rows in step.chunks():
            if sequence not in gone:
                try:
                    self._accept(sequence, chunk, rows, step.drafts.get(sequence, []), results)
                except ModelFailedError:
                    raise
                except Exception as error:
                    self._fail(sequence, "The model failed on this request.", error)

    def _accept(
        self, sequence: Sequence, chunk: Chunk, rows: range, forks: list[Sequence], results: Any
    ) -> None:
        """Record a chunk's rows, up to the first that follows a wrong draft token."""
        first_draft_row = len(rows) - len(forks)
        for row in rows[:first_draft_row]:
            self._record(sequence, results.tokens[row], results.scores.get(row))
        accepted = 0
        for row, fork in zip(rows[first_draft_row:], forks, strict=True):
            if sequence.progress.is_last or fork.tokens[-1] != sequence.tokens[-1]:
                break
            accepted += 1
            self._record(sequence, results.tokens[row], results.scores.get(row))
        self.num_draft_tokens += len(forks)
        self.num_accepted_tokens += accepted
        # Rejected draft tokens lie beyond the computed ones, where nothing reads or publishes them.
        self._advance(sequence, len(chunk.tokens) - len(forks) + accepted)

    def _advance(self, sequence: Sequence, count: int) -> None:
        progress = sequence.progress
        if progress.error:  # its blocks may hold NaN, and so are not published
            self.cancel(sequence)
            return
        self.scheduler.advance(sequence, count)
        if progress.finish_reason:
            self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        self.cancel(sequence)
        # Only now, or a sequence that can never fit would be retried for ever.
        self._token_limit = min(sys.maxsize, 2 * self._token_limit)

    def _record(self, sequence: Sequence, token: int, score: Score | None) -> None:
        if sequence.has_prompt_to_score:
            sequence.next_logits_position += 1
            sequence.progress.prompt_scores += [score] if score else []
        elif sequence.is_full:
            sequence.progress.finish_reason = "length"
        else:
            self._accept_token(sequence, token, score)

    def _accept_token(self, sequence: Sequence, token: int, score: Score | None) -> None:
        sequence.next_logits_position += 1
        if token != NO_TOKEN:
            if score:
                sequence.progress.scores.append(score)
            sequence.append(token)
        elif sequence.grammar and sequence.grammar.error:
            sequence.progress.error = sequence.grammar.error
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
