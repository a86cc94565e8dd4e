"""Guessing with a smaller model, which has a KV cache and a scheduler of its own."""

from dataclasses import dataclass, field, replace

from serve_app.engine.blocks import BlockPool
from serve_app.engine.runner import Chunk, Runner
from serve_app.engine.sampler import LogitsReader, Reading
from serve_app.engine.scheduler import Scheduler
from serve_app.engine.sequence import Sequence
from serve_app.engine.speculation import LONGEST_DRAFT
from serve_app.types import Job, SamplingParams

_PRIOR, _LEARNING_RATE = 0.7, 0.08
_RECOVERY_RATE = 0.01  # towards the prior, in a step without guesses, so that it tries again
_STEP_TOKENS = 64  # streams wait while it reads a prompt


@dataclass
class _Record:
    shadow: Sequence  # the sequence's true tokens, as the draft model has them
    rate: float = _PRIOR
    guess: list[int] = field(default_factory=list)  # all but the last are in the shadow's blocks


class ModelDrafter:
    """It draws the same numbers as the model will, so it can guess sampled tokens too."""

    def __init__(self, runner: Runner, sampler: LogitsReader, max_batch: int, cost: float) -> None:
        self.runner, self._sampler, self.cost = runner, sampler, cost
        pool = BlockPool(runner.block_count)
        self.scheduler = Scheduler(pool, runner.block_size, max_batch, share=True)
        self._max_context = min(runner.max_context, runner.block_count * runner.block_size)
        self._records: dict[Sequence, _Record] = {}

    def chances(self, sequence: Sequence) -> list[float]:
        room = min(self._max_context, sequence.max_length - 1) - len(sequence.tokens)
        if room <= 0:
            self.forget(sequence)
            return []
        if sequence not in self._records:
            job = Job(sequence.tokens, SamplingParams(), tenant=sequence.job.tenant)
            self._records[sequence] = _Record(Sequence(job, self._max_context))
            self.scheduler.add(self._records[sequence].shadow)
        record = self._records[sequence]
        self._follow(record, sequence)
        return [record.rate] * min(room, LONGEST_DRAFT)

    def guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        for record in self._records.values():
            record.guess = []
        budget = min(_STEP_TOKENS, self.runner.max_step_tokens)
        plan = self.scheduler.plan(budget, budget)
        # Each sequence as it would be after its guesses so far. One that lags only catches up.
        futures = {}
        chunks = {shadow: replace(chunk, logits=0) for shadow, chunk in plan.items()}
        for sequence in counts:
            shadow = self._records[sequence].shadow
            if shadow in plan and plan[shadow].logits:
                del chunks[shadow]
                futures[sequence], chunks[shadow] = sequence, plan[shadow]
        tokens = self._choose(list(chunks.values()), futures)
        for shadow, chunk in plan.items():
            self.scheduler.advance(shadow, len(chunk.tokens))
        while tokens:
            earlier, futures, chunks = futures, {}, {}
            for sequence, token in tokens.items():
                shadow, guess = self._records[sequence].shadow, self._records[sequence].guess
                guess.append(token)
                if (
                    len(guess) < counts[sequence]
                    and self.scheduler.reserve(shadow, len(guess)) == len(guess)
                    and (future := earlier[sequence].supposing(token))
                ):
                    futures[sequence], start = future, len(future.tokens) - 1
                    chunks[shadow] = replace(plan[shadow], tokens=[token], start=start)
            tokens = self._choose(list(chunks.values()), futures)
        return {sequence: self._records[sequence].guess for sequence in counts}

    def forget(self, sequence: Sequence) -> None:
        if record := self._records.pop(sequence, None):
            self.scheduler.remove(record.shadow)

    def _follow(self, record: _Record, sequence: Sequence) -> None:
        """Give the shadow the new tokens, and keep what it computed for the right guesses."""
        shadow, guess, record.guess = record.shadow, record.guess, []
        new = sequence.tokens[len(shadow.tokens) :]
        shadow.tokens += new
        shadow.unread = len(shadow.tokens) - 1
        if not guess:
            record.rate += _RECOVERY_RATE * (_PRIOR - record.rate)
        right = 0
        for guessed, true in zip(guess, new, strict=False):
            record.rate += _LEARNING_RATE * ((guessed == true) - record.rate)
            if guessed != true:
                break
            right += 1
        if right and shadow.blocks:
            self.scheduler.advance(shadow, min(right, len(guess) - 1, len(new) - 1))

    def _choose(
        self, chunks: list[Chunk], futures: dict[Sequence, Sequence]
    ) -> dict[Sequence, int]:
        logits = self.runner.forward(chunks) if chunks else None
        readings = [Reading(row, future, None, None) for row, future in enumerate(futures.values())]
        if readings:
            self._sampler.read(logits, readings)
        pairs = zip(futures, readings, strict=True)
        return {sequence: read.token for sequence, read in pairs if read.token is not None}
