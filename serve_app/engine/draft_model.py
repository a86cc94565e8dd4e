"""Drafting with a smaller model, which has a KV cache and a scheduler of its own."""

from dataclasses import dataclass, field, replace

from serve_app.engine.batch import Batch, Chunk
from serve_app.engine.runner import Runner
from serve_app.engine.sampling import NO_TOKEN, SampleRows
from serve_app.engine.scheduler import Scheduler
from serve_app.engine.sequence import Sequence
from serve_app.engine.speculation import MAX_DRAFT_TOKENS
from serve_app.types import Job, SamplingParams

_PRIOR = 0.7
_LEARNING_RATE = 0.08
_RECOVERY_RATE = 0.01  # towards the prior, in a step without a draft, so that it tries again
_STEP_TOKENS = 64  # streams wait while it reads a prompt


@dataclass
class _DraftState:
    """What the draft model keeps for one of the target model's sequences."""

    sequence: Sequence  # the true tokens, in the draft model's own blocks
    acceptance_rate: float = _PRIOR
    draft_tokens: list[int] = field(default_factory=list)  # all but the last are in those blocks


class ModelDrafter:
    """A drafter that runs a smaller model.

    It draws the same numbers as the target model will, so it can draft sampled tokens too.
    """

    def __init__(self, runner: Runner, max_batch: int, cost: float) -> None:
        self.runner = runner
        self.cost = cost
        self.scheduler = Scheduler(runner, max_batch)
        self._states: dict[Sequence, _DraftState] = {}

    def acceptance_rates(self, sequence: Sequence) -> list[float]:
        max_context = self.scheduler.max_context
        room = min(max_context, sequence.max_length - 1) - len(sequence.tokens)
        if room <= 0:
            self.forget(sequence)
            return []
        if sequence not in self._states:
            job = Job(sequence.tokens, SamplingParams(), tenant=sequence.job.tenant)
            self._states[sequence] = _DraftState(Sequence(job, max_context))
            self.scheduler.add(self._states[sequence].sequence)
        state = self._states[sequence]
        self._catch_up(state, sequence)
        return [state.acceptance_rate] * min(room, MAX_DRAFT_TOKENS)

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        for state in self._states.values():
            state.draft_tokens = []
        budget = min(_STEP_TOKENS, self.runner.max_step_tokens)
        schedule = self.scheduler.chunks(self.scheduler.schedule(budget, budget))
        # A sequence that lags only catches up in this step, and gets no draft.
        lagging = dict(schedule)
        drafting: dict[Sequence, Chunk] = {}
        for target in counts:
            own = self._states[target].sequence
            if own in schedule and schedule[own].num_logits:
                drafting[target] = lagging.pop(own)
        chunks = [replace(chunk, num_logits=0) for chunk in lagging.values()]
        forks = {target: target for target in drafting}  # each one, after its draft so far
        tokens = self._sample([*chunks, *drafting.values()], forks)
        for own, chunk in schedule.items():
            self.scheduler.advance(own, len(chunk.tokens))
        while tokens:
            forks = self._extend(tokens, forks, counts)
            chunks = [
                replace(drafting[target], tokens=fork.tokens[-1:], start=len(fork.tokens) - 1)
                for target, fork in forks.items()
            ]
            tokens = self._sample(chunks, forks)
        return {target: self._states[target].draft_tokens for target in counts}

    def forget(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence, None):
            self.scheduler.remove(state.sequence)

    def _extend(
        self,
        tokens: dict[Sequence, int],
        forks: dict[Sequence, Sequence],
        counts: dict[Sequence, int],
    ) -> dict[Sequence, Sequence]:
        """Add a token to each draft. Returns the forks of those that are to grow further."""
        growing = {}
        for target, token in tokens.items():
            state = self._states[target]
            state.draft_tokens.append(token)
            length = len(state.draft_tokens)
            if length == counts[target] or self.scheduler.reserve(state.sequence, length) < length:
                continue
            if fork := forks[target].fork(token):
                growing[target] = fork
        return growing

    def _catch_up(self, state: _DraftState, target: Sequence) -> None:
        """Take the target's new tokens, and keep what was computed for the accepted ones."""
        own = state.sequence
        draft_tokens = state.draft_tokens
        state.draft_tokens = []
        new_tokens = target.tokens[len(own.tokens) :]
        own.tokens += new_tokens
        own.next_logits_position = len(own.tokens) - 1
        if not draft_tokens:
            state.acceptance_rate += _RECOVERY_RATE * (_PRIOR - state.acceptance_rate)
        accepted = 0
        for drafted, true in zip(draft_tokens, new_tokens, strict=False):
            state.acceptance_rate += _LEARNING_RATE * ((drafted == true) - state.acceptance_rate)
            if drafted != true:
                break
            accepted += 1
        if accepted and own.blocks:
            self.scheduler.advance(own, min(accepted, len(draft_tokens) - 1, len(new_tokens) - 1))

    def _sample(self, chunks: list[Chunk], forks: dict[Sequence, Sequence]) -> dict[Sequence, int]:
        """Run a step, and give each target the token that follows its fork, if any may."""
        if not chunks:
            return {}
        logits = self.runner.forward(Batch.pack(chunks))
        if not forks:
            return {}
        tokens, _ = self.runner.sampler.sample(logits, SampleRows(list(forks.values())))
        pairs = zip(forks, tokens, strict=True)
        return {target: token for target, token in pairs if token != NO_TOKEN}
