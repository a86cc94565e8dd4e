"""The engine: each step schedules a batch, runs the model on it and samples."""

import logging
import sys
from typing import TYPE_CHECKING

from serve_app.engine.blocks import BlockPool
from serve_app.engine.runner import Chunk, Runner
from serve_app.engine.sampler import LogitsReader, Reading
from serve_app.engine.scheduler import Scheduler
from serve_app.engine.sequence import Sequence
from serve_app.errors import GenerationError, context_overflow, first_line
from serve_app.types import Job

if TYPE_CHECKING:  # the engine also runs where llguidance is not installed
    from serve_app.engine.grammar import Grammar

logger = logging.getLogger(__name__)


class Engine:
    """For one thread. Results collect in each sequence until its `report` is called."""

    def __init__(self, runner: Runner, sampler: LogitsReader, max_batch: int) -> None:
        self.runner, self.sampler = runner, sampler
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
        if length + (job.sampling.max_tokens != 0) > self.max_context:
            sequence.progress.error = context_overflow(self.max_context, length, "prompt")
        elif grammar and grammar.error:
            sequence.progress.error = grammar.error
        elif sequence.unread >= len(sequence.tokens) - 1 >= sequence.max_length - 1:
            sequence.progress.finish_reason = "length"  # nothing to score, nothing to generate
        else:
            self.scheduler.waiting.append(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> None:
        plan = self.scheduler.plan(min(self.runner.max_step_tokens, self._token_limit))
        if not plan:
            return
        readings = _readings(plan)
        try:
            logits = self.runner.forward(list(plan.values()))
            if readings:
                self.sampler.read(logits, readings)
        except MemoryError as error:
            logger.warning("A step ran out of memory: %s", first_line(error))
            self._back_off(plan)
            return
        for sequence, chunk in plan.items():
            self.scheduler.advance(sequence, len(chunk.tokens))
        for reading in readings:
            _record(reading)
        for sequence in plan:
            if sequence.progress.is_last:
                self.scheduler.remove(sequence)
                # Only now, or a sequence that can never fit would be retried for ever.
                self._token_limit = min(sys.maxsize, 2 * self._token_limit)

    def _back_off(self, plan: dict[Sequence, Chunk]) -> None:
        """Preempt, and halve the next steps. What fails alone, with one token, cannot be served."""
        running, tokens = self.scheduler.running, sum(len(chunk.tokens) for chunk in plan.values())
        if tokens == len(running) == 1:
            running[0].progress.error = GenerationError("The model ran out of memory.")
            self.scheduler.remove(running[0])
            self._token_limit = sys.maxsize
            return
        self._token_limit = max(1, tokens // 2)
        # Writing to blocks again does no harm, but a runner's own caches are now half-way.
        for sequence in running[1:][-1:] if self.runner.shares_blocks else running[::-1]:
            self.scheduler.preempt(sequence)


def _readings(plan: dict[Sequence, Chunk]) -> list[Reading]:
    """One for each row of logits: it scores a token that is known, or gives a new one."""
    readings: list[Reading] = []
    for sequence, chunk in plan.items():
        tokens, alternatives = sequence.tokens, sequence.sampling.logprobs
        for position in range(sequence.unread + 1, sequence.unread + 1 + chunk.logits):
            if position < len(tokens):
                reading = Reading(len(readings), sequence, tokens[position], alternatives or 0)
            elif position < sequence.max_length:
                reading = Reading(len(readings), sequence, None, alternatives)
            else:  # there is no room for a token, so nothing is asked of this row
                reading = Reading(len(readings), sequence, 0, None)
            readings.append(reading)
    return readings


def _record(reading: Reading) -> None:
    sequence, scores = reading.sequence, [reading.score] if reading.score else []
    sequence.unread += 1
    if sequence.unread < len(sequence.tokens):
        sequence.progress.prompt_scores += scores
    elif len(sequence.tokens) >= sequence.max_length:
        sequence.progress.finish_reason = "length"
    elif reading.token is None:
        failure = GenerationError("The model's logits allow no token.")
        sequence.progress.error = (sequence.grammar and sequence.grammar.error) or failure
    else:
        sequence.progress.scores += scores
        sequence.append(reading.token)
