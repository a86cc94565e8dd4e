"""The engine for jobs that embed or rerank: it pools where the other samples."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from serve_app.engine.batch import Chunk
from serve_app.engine.core import Engine
from serve_app.engine.pooler import Floats, Pooler
from serve_app.engine.runner import Runner
from serve_app.engine.self_test import run_pooling_self_test
from serve_app.engine.sequence import Sequence
from serve_app.engine.step import Step
from serve_app.errors import input_too_long
from serve_app.types import Job

if TYPE_CHECKING:
    from serve_app.engine.grammar import Grammar


@dataclass(eq=False)
class _Inputs:
    """The texts of one job. Each becomes a sequence of its own, when its turn is near."""

    unstarted: deque[tuple[int, Job]]  # with each one's index
    started: dict[Sequence, int] = field(default_factory=dict)
    vectors: dict[int, Floats] = field(default_factory=dict)
    cached_tokens: int = 0

    @property
    def pending_tokens(self) -> int:
        return sum(sequence.num_pending_tokens for sequence in self.started)


class PoolingEngine(Engine):
    """Batches the texts of many jobs, and reports each job's vectors together.

    The sequence that `add` returns is never scheduled; it only carries the job's progress.
    """

    def __init__(self, runner: Runner, max_batch: int, pooler: Pooler) -> None:
        super().__init__(runner, max_batch)
        self._pooler = pooler
        self._jobs: dict[Sequence, _Inputs] = {}
        self._hidden: dict[Sequence, list[Floats]] = {}  # of each text's chunks so far

    @property
    def idle(self) -> bool:
        return not self._jobs

    def add(self, job: Job, grammar: "Grammar | None" = None) -> Sequence:
        handle = Sequence(job, self.max_context)
        longest = max(span.length for span in job.inputs)
        if longest > self.max_context:  # the KV cache may hold less than the model's context
            handle.progress.error = input_too_long(self.max_context, longest, "input")
        else:
            self._jobs[handle] = _Inputs(deque(enumerate(_split(job))))
        return handle

    def cancel(self, sequence: Sequence) -> None:
        super().cancel(sequence)
        self._hidden.pop(sequence, None)
        if inputs := self._jobs.pop(sequence, None):
            for text in inputs.started:
                self.cancel(text)

    def step(self) -> None:
        for inputs in self._jobs.values():
            self._start_texts(inputs)
        super().step()
        for handle in list(self._jobs):
            self._gather_vectors(handle)

    def _start_texts(self, inputs: _Inputs) -> None:
        """Each job fills an equal part of a step, so that a new one is never far from its turn."""
        share = self.runner.max_step_tokens / len(self._jobs)
        while inputs.unstarted and inputs.pending_tokens < share:
            index, job = inputs.unstarted.popleft()
            text = Sequence(job, self.max_context)
            if not self._pooler.reads_only_last:
                text.next_logits_position = job.inputs[0].first_pooled
            inputs.started[text] = index
            self.scheduler.add(text)

    def _gather_vectors(self, handle: Sequence) -> None:
        inputs = self._jobs[handle]
        for text in [text for text in inputs.started if text.progress.is_last]:
            if text.progress.error:
                handle.progress.error = text.progress.error
                self.cancel(handle)
                return
            inputs.vectors[inputs.started.pop(text)] = text.progress.vectors[0]
            inputs.cached_tokens += text.num_cached_tokens or 0
        if not inputs.started and not inputs.unstarted:
            handle.progress.vectors = np.stack([v for _, v in sorted(inputs.vectors.items())])
            handle.num_cached_tokens = inputs.cached_tokens
            handle.progress.finish_reason = "stop"
            self.cancel(handle)

    def _compute(self, step: Step) -> Any:
        batch = self.scheduler.tables.batch(step.schedule, self.runner.adapter_names)
        return self.runner.forward(batch)

    def _accept(
        self, sequence: Sequence, chunk: Chunk, rows: range, forks: list[Sequence], results: Any
    ) -> None:
        hidden = results[rows.start : rows.stop]
        sequence.next_logits_position += len(hidden)
        if len(chunk.tokens) < sequence.num_pending_tokens:
            self.scheduler.advance(sequence, len(chunk.tokens))
            self._hidden.setdefault(sequence, []).append(hidden.copy())
            return
        if earlier := self._hidden.get(sequence):
            hidden = np.concatenate([*earlier, hidden])
        vector = self._pooler.pool(hidden, len(sequence.tokens) - len(hidden))
        if not np.isfinite(vector).all():  # before its blocks are published
            self._fail(sequence, "The model's output for this text is not finite.")
            return
        self.scheduler.advance(sequence, len(chunk.tokens))
        sequence.progress.vectors = vector[None]
        sequence.progress.finish_reason = "stop"
        self._finish(sequence)

    def _run_self_test(self, block: int) -> None:
        run_pooling_self_test(self.runner, block)


def _split(job: Job) -> list[Job]:
    jobs = []
    start = 0
    for span in job.inputs:
        jobs.append(replace(job, prompt=job.prompt[start : start + span.length], inputs=[span]))
        start += span.length
    return jobs
