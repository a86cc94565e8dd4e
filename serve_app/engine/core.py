"""The engine: each step schedules a batch, runs the model on it and samples."""

from serve_app.engine.blocks import BlockPool
from serve_app.engine.grammar import Grammar
from serve_app.engine.runner import Runner
from serve_app.engine.sampler import Logits, Sampler, score
from serve_app.engine.scheduler import Scheduler
from serve_app.engine.sequence import Sequence
from serve_app.errors import GenerationError, context_overflow
from serve_app.types import Job


class Engine:
    """For one thread. Results collect in each sequence until its `report` is called."""

    def __init__(self, runner: Runner, sampler: Sampler, max_batch: int) -> None:
        self.runner, self.sampler = runner, sampler
        pool = BlockPool(runner.block_count)
        self.scheduler = Scheduler(pool, runner.block_size, max_batch, runner.shares_blocks)
        self.max_context = min(runner.max_context, runner.block_count * runner.block_size)

    @property
    def idle(self) -> bool:
        return not self.scheduler.running and not self.scheduler.waiting

    def add(self, job: Job, grammar: Grammar | None = None) -> Sequence:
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
        plan = self.scheduler.plan(self.runner.max_step_tokens)
        if not plan:
            return
        logits = self.runner.forward(list(plan.values()))
        due: dict[Sequence, int] = {}  # the row to sample each one's next token from
        row = 0
        for sequence, chunk in plan.items():
            self.scheduler.advance(sequence, len(chunk.tokens))
            if _read_logits(sequence, logits[row : row + chunk.logits]):
                due[sequence] = row + chunk.logits - 1
            row += chunk.logits
        if due:
            self._sample(list(due), logits if len(due) == row else logits[list(due.values())])
        for sequence in plan:
            if sequence.progress.is_last:
                self.scheduler.remove(sequence)

    def _sample(self, sequences: list[Sequence], logits: Logits) -> None:
        raw = [
            None if sequence.sampling.logprobs is None else row.copy()
            for sequence, row in zip(sequences, logits, strict=True)
        ]
        tokens = self.sampler.choose(logits, sequences)
        for sequence, token, row in zip(sequences, tokens, raw, strict=True):
            if token is None:
                failure = GenerationError("The model's logits allow no token.")
                sequence.progress.error = (sequence.grammar and sequence.grammar.error) or failure
                continue
            if row is not None:
                sequence.progress.scores.append(score(row, token, sequence.sampling.logprobs or 0))
            sequence.append(token)


def _read_logits(sequence: Sequence, logits: Logits) -> bool:
    """Score prompt tokens. Returns whether the last row is to give a new token."""
    for row in logits:
        sequence.unread += 1
        if sequence.unread < len(sequence.tokens):
            token, alternatives = sequence.tokens[sequence.unread], sequence.sampling.logprobs
            sequence.progress.prompt_scores.append(score(row, token, alternatives or 0))
    if sequence.unread < len(sequence.tokens):
        return False
    if len(sequence.tokens) < sequence.max_length:
        return True
    sequence.progress.finish_reason = "length"
    return False
