"""A model as one ingress has it: its turn to wait for, its replicas, and its tokenizer."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from serve_app.deployments.applications import Applications
from serve_app.deployments.metrics import watch_queue
from serve_app.deployments.pool import ReplicaPool
from serve_app.deployments.tokenizer import RemoteTokenizer, TokenizerHandles
from serve_app.planning.autoscaling import job_capacity
from serve_app.registry.admission import Admission, RetiredError
from serve_app.registry.residency import Phase
from serve_app.registry.revision import Revision
from serve_app.types import Job, Progress


class Connection:
    """One ingress's way to the replicas of one key. It outlasts a change of adapters."""

    def __init__(
        self, revision: Revision, tokenizers: TokenizerHandles, on_wait: Callable[[], None]
    ) -> None:
        spec = revision.spec
        capacity = job_capacity(spec.config)
        self.admission = Admission(revision.name, capacity, spec.limits.queue_s, on_wait)
        self.tokenizer = RemoteTokenizer(tokenizers.of(spec), revision.key, spec)
        self.pool: ReplicaPool | None = None  # while it is deployed
        self._revision = revision
        self._gauges: asyncio.Task[None] | None = None

    async def set_phase(self, phase: Phase | None, applications: Applications) -> None:
        old_pool = self.pool
        if phase not in ("open", "closed"):
            self.pool = None
        elif not self.pool:
            self.pool = ReplicaPool(self._revision.spec, applications.handle(self._revision))
        self.admission.set_phase(phase)
        if old_pool and not self.pool:
            await old_pool.close()

    def export_gauges(self) -> None:
        """From its first job on, since only a job tells the pool of the router's replicas."""
        self._gauges = self._gauges or watch_queue(self._revision.name, self._load)

    def stop_gauges(self) -> None:
        if self._gauges:
            self._gauges.cancel()
        self._gauges = None

    def _load(self) -> dict[str, int]:
        pool = self.pool
        queued = len(self.admission.arrivals) + (pool.queued if pool else 0)
        return {"queued": queued, "replicas": pool.count_replicas() if pool else 0}


class ManagedModel:
    """One revision, as the service sees it. `current` finds what now has a model's name."""

    def __init__(
        self,
        revision: Revision,
        connection: Connection,
        current: Callable[[str], "ManagedModel | None"],
    ) -> None:
        self.revision = revision
        self.spec = revision.spec
        self.card = revision.spec.card
        self.max_batch = revision.spec.config.max_batch
        self.connection = connection
        self._current = current

    async def generate(self, job: Job, requeued: bool) -> AsyncGenerator[Progress]:
        connection = self.connection
        connection.export_gauges()
        arrival = time.monotonic()
        try:
            async with connection.admission.admitted(requeued):
                assert connection.pool
                waited_s = time.monotonic() - arrival
                reports = connection.pool.generate(self._addressed(job), requeued, waited_s)
                async with aclosing(reports) as run:
                    async for progress in run:
                        yield progress
        except RetiredError:  # it waited, while its successor took its room
            successor = self._current(self.card.name)
            if not (successor and self._can_hand_over(job, successor)):
                raise
            async with aclosing(successor.generate(job, requeued)) as run:
                async for progress in run:
                    yield progress

    async def wake(self) -> None:
        if (await self.status())["state"] != "ready":
            async with self.connection.admission.admitted(requeued=False):
                assert self.connection.pool
                await self.connection.pool.wake()

    async def status(self) -> dict[str, Any]:
        waiting = len(self.connection.admission.arrivals)
        if pool := self.connection.pool:
            status = await pool.status()
            if self.connection.pool is pool:  # or it was evicted in the meantime
                return status | {"queued": status["queued"] + waiting}
        wanted = self.revision.min_replicas or min(1, waiting)
        state = "loading" if wanted else "asleep"
        return {
            "state": state,
            "error": None,
            "replicas": [],
            "replicas_wanted": wanted,
            "queued": waiting,
        }

    def _addressed(self, job: Job) -> Job:
        if not job.adapter:
            return job
        revision = self.revision
        return replace(job, adapter=revision.adapter_ids[job.adapter], adapters=revision.adapters)

    def _can_hand_over(self, job: Job, successor: "ManagedModel") -> bool:
        """Only a whole answer, whose prompt the successor would have encoded alike."""
        ours, theirs = self.spec, successor.spec
        return (
            job.task != "embed"  # a request's other jobs may have run here
            and not job.generated
            and job.adapter in (None, *theirs.adapters)
            and (ours.tokenizer, ours.chat_template) == (theirs.tokenizer, theirs.chat_template)
            and ours.card.vocabulary == theirs.card.vocabulary
            and ours.card.task == theirs.card.task
            and len(job.prompt) < theirs.card.max_context
        )
