"""Running one answer: a job goes to the replicas, and deltas come back."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from serve_app.routing.failover import Failover, Replicas
from serve_app.service.usage import UsageCounter, note_result
from serve_app.text.answer import Answer
from serve_app.text.vocabulary import Vocabulary
from serve_app.types import Delta, Job, Markup, Request, RequestRecord, Usage


@dataclass(frozen=True)
class Generation:
    """A request that has passed every check, and has not started."""

    request: Request
    job: Job
    vocabulary: Vocabulary
    markup: Markup
    failover: Failover
    counter: UsageCounter

    @property
    def replicas(self) -> Replicas:
        return self.failover.replicas

    @property
    def record(self) -> RequestRecord:
        return self.counter.record

    async def deltas(self) -> AsyncGenerator[Delta]:
        """Run it. Closing the generator frees the sequence in its replica."""
        self.counter.begin(len(self.job.prompt))
        answer = Answer(self.request, self.job, self.vocabulary, self.markup)
        counted = Usage()
        async with aclosing(self.failover.reports(self.job, answer.resume, self.record)) as reports:
            async for progress in reports:
                if progress.error:
                    raise progress.error
                try:
                    delta = answer.advance(progress)
                finally:  # tokens count even if what they spell is an error
                    if progress.tokens or progress.finish_reason:
                        note_result(self.record, progress)
                        usage = answer.usage
                        self.counter.add(counted, usage)
                        counted = usage
                delta.usage = self.record.usage
                if delta.finish_reason:
                    break
                if delta.has_content:
                    yield delta
        yield delta

    def limited(self, max_tokens: int) -> "Generation":
        """For limits that depend on the prompt's length."""
        limit = min(max_tokens, self.job.sampling.max_tokens or max_tokens)
        return self._with(max_tokens=limit)

    def without_end(self, tokens: int) -> "Generation":
        """Ban end tokens for so long. Unlike `min_tokens`, this lets stop strings stop."""
        return self._with(min_tokens=tokens)

    def variant(self, number: int) -> "Generation":
        """Another answer to the same request; number 0 is this one."""
        return self._with(seed=(self.job.sampling.seed or 0) + (number << 40))

    def _with(self, **sampling: Any) -> "Generation":
        return replace(self, job=replace(self.job, sampling=replace(self.job.sampling, **sampling)))
