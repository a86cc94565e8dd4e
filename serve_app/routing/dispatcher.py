"""Which waiting job goes next, and to which replica."""

import asyncio
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field

from serve_app.errors import OverloadedError
from serve_app.routing.affinity import PrefixIndex, prefix_hashes
from serve_app.types import Job

_LOAD_PER_BLOCK = 2  # a cached block is worth running beside this many more jobs


@dataclass(eq=False)
class QueuedJob:
    """A job as the dispatcher knows it, from the start of its wait until it is released."""

    job: Job
    requeued: bool = False  # it has had a slot before, so it goes first and is never refused
    replica: str | None = None  # where it has a slot
    answer: list[int] = field(default_factory=list)  # the tokens that this replica has made


@dataclass(eq=False)
class _ReplicaState:
    """What one ingress knows of a replica."""

    own_jobs: int = 0  # from this ingress
    other_jobs: int = 0  # from other ingresses, when it last said
    paused: bool = False
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)

    @property
    def load(self) -> int:
        return self.own_jobs + self.other_jobs


class Dispatcher:
    """One model's fair queue and load balancer, at one ingress.

    A replica has `max_batch` slots, and `max_queue` more jobs may wait. Use it from one event loop.
    """

    def __init__(self, model: str, max_batch: int, max_queue: int) -> None:
        self._model = model
        self._max_batch = max_batch
        self._max_queue = max_queue
        self.replicas: dict[str, _ReplicaState] = {}
        # In order of arrival. Each future gets the name of the job's replica.
        self.waiting: dict[QueuedJob, asyncio.Future[str]] = {}
        # The same jobs by tenant, or under None if they were requeued. No queue here is empty.
        self._queues: dict[str | None, deque[QueuedJob]] = {}
        self._running: Counter[str] = Counter()  # by tenant

    async def acquire(self, queued: QueuedJob) -> str:
        """Wait for a slot, and name its replica. However this ends, `release` the job later."""
        slot = asyncio.Future[str]()
        self.waiting[queued] = slot
        self._queues.setdefault(_queue_key(queued), deque()).append(queued)
        self._dispatch()
        if not queued.requeued:
            self._shed_load()
        return await slot

    def release(self, queued: QueuedJob) -> None:
        """End the job's wait, or free its slot. It may be repeated."""
        if queued in self.waiting:
            self._dequeue(queued).cancel()
        if queued.replica is None:
            return
        if replica := self.replicas.get(queued.replica):
            replica.own_jobs -= 1
            if queued.answer:  # the next turn of a chat repeats it
                replica.prefixes.add(prefix_hashes(queued.job, queued.answer))
        self._running -= Counter([queued.job.tenant])  # unlike `[tenant] -= 1`, this drops zeros
        queued.replica = None
        self._dispatch()

    def set_replicas(self, names: Collection[str]) -> None:
        self.replicas = {name: self.replicas.get(name) or _ReplicaState() for name in names}
        self._dispatch()

    def set_load(self, name: str, jobs: int) -> None:
        """Record how many jobs a replica says that it has, from all ingresses."""
        if replica := self.replicas.get(name):
            replica.other_jobs = max(0, jobs - replica.own_jobs)

    def pause(self, name: str, seconds: float) -> None:
        """Send nothing there for a while: it has turned a job away, or cannot be reached."""
        replica = self.replicas.get(name)
        if replica and not replica.paused:
            replica.paused = True
            asyncio.get_running_loop().call_later(seconds, self._resume, replica)

    def _resume(self, replica: _ReplicaState) -> None:
        replica.paused = False
        self._dispatch()

    def _dispatch(self) -> None:
        while self._queues and (candidates := self._replicas_with_room()):
            queued = self._next_job()
            slot = self._dequeue(queued)
            if slot.done():  # its caller was cancelled, and has not released it yet
                continue
            name = self._choose_replica(queued.job, candidates)
            queued.replica = name
            self.replicas[name].own_jobs += 1
            self._running[queued.job.tenant] += 1
            slot.set_result(name)

    def _next_job(self) -> QueuedJob:
        """A requeued job, or else the oldest of the tenant that has the fewest running."""
        if None in self._queues:
            return self._queues[None][0]
        tenant = min(self._tenant_queues(), key=lambda tenant: self._running[tenant])
        self._queues[tenant] = self._queues.pop(tenant)  # to the back: round robin among equals
        return self._queues[tenant][0]

    def _replicas_with_room(self) -> dict[str, _ReplicaState]:
        # `other_jobs` may be stale, and only sending a job finds out. So it bars no replica.
        return {
            name: replica
            for name, replica in self.replicas.items()
            if replica.own_jobs < self._max_batch and not replica.paused
        }

    def _choose_replica(self, job: Job, candidates: dict[str, _ReplicaState]) -> str:
        """The one that has the job's prefix, unless it is much busier than another."""
        hashes = prefix_hashes(job)
        cached = {name: state.prefixes.cached_blocks(hashes) for name, state in candidates.items()}
        cached_by_all = min(cached.values())

        def cost(name: str) -> tuple[float, int]:
            extra_blocks = cached[name] - cached_by_all
            advantage = min(_LOAD_PER_BLOCK * extra_blocks, self._max_batch / 2)
            return candidates[name].load - advantage, -cached[name]

        chosen = min(candidates, key=cost)
        candidates[chosen].prefixes.add(hashes)
        return chosen

    def _shed_load(self) -> None:
        """Above the limit, refuse the newest job of the longest queue: one key cannot fill it."""
        queues = self._tenant_queues().values()
        if not queues or len(self.waiting) <= self._max_queue + self._free_slots():
            return
        newest = next(reversed(self.waiting))
        longest = max(queues, key=lambda queue: (len(queue), queue[-1] is newest))
        slot = self._dequeue(longest[-1])
        if not slot.done():
            problem = f"The queue of {self._model!r} is full; try again shortly."
            slot.set_exception(OverloadedError(problem))

    def _free_slots(self) -> int:
        if not self.replicas:
            return self._max_batch  # a first replica is on its way
        return sum(max(0, self._max_batch - replica.load) for replica in self.replicas.values())

    def _tenant_queues(self) -> dict[str, deque[QueuedJob]]:
        return {tenant: queue for tenant, queue in self._queues.items() if tenant is not None}

    def _dequeue(self, queued: QueuedJob) -> asyncio.Future[str]:
        key = _queue_key(queued)
        self._queues[key].remove(queued)
        if not self._queues[key]:
            del self._queues[key]
        return self.waiting.pop(queued)


def _queue_key(queued: QueuedJob) -> str | None:
    return None if queued.requeued else queued.job.tenant
