"""Which waiting job goes next, and to which replica."""

import asyncio
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from serve_app.errors import OverloadedError
from serve_app.routing.affinity import PrefixIndex, prefix_hashes
from serve_app.shares import has_room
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

    tenants: Counter[str] = field(default_factory=Counter)  # of the jobs from this ingress
    other_jobs: int = 0  # from other ingresses, when it last said
    paused: bool = False
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)

    @property
    def own_jobs(self) -> int:
        return self.tenants.total()

    @property
    def load(self) -> int:
        return self.own_jobs + self.other_jobs


class _QueueName(NamedTuple):
    is_new: bool  # false for requeued jobs
    tenant: str


class Dispatcher:
    """One model's fair queue and load balancer, at one ingress.

    A replica has `max_batch` slots, and `max_queue` more jobs may wait. A tenant that is below its
    share is sent to a full replica too, which preempts for it. Use it from one event loop.
    """

    def __init__(self, model: str, max_batch: int, max_queue: int) -> None:
        self._model = model
        self._max_batch = max_batch
        self._max_queue = max_queue
        self.replicas: dict[str, _ReplicaState] = {}
        # In order of arrival. Each future gets the name of the job's replica.
        self.waiting: dict[QueuedJob, asyncio.Future[str]] = {}
        self._queues: dict[_QueueName, deque[QueuedJob]] = {}  # the same jobs; none is empty
        self._running: Counter[str] = Counter()  # by tenant

    async def acquire(self, queued: QueuedJob) -> str:
        """Wait for a slot, and name its replica. However this ends, `release` the job later."""
        slot = asyncio.Future[str]()
        self.waiting[queued] = slot
        self._queues.setdefault(_queue_name(queued), deque()).append(queued)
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
        one_job = Counter([queued.job.tenant])  # unlike `[tenant] -= 1`, subtracting it drops zeros
        if replica := self.replicas.get(queued.replica):
            replica.tenants -= one_job
            if queued.answer:  # the next turn of a chat repeats it
                replica.prefixes.add(prefix_hashes(queued.job, queued.answer))
        self._running -= one_job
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
        while turn := self._next_turn():
            queued, candidates = turn
            slot = self._dequeue(queued)
            if slot.done():  # its caller was cancelled, and has not released it yet
                continue
            name = self._choose_replica(queued.job, candidates)
            queued.replica = name
            self.replicas[name].tenants[queued.job.tenant] += 1
            self._running[queued.job.tenant] += 1
            slot.set_result(name)

    def _next_turn(self) -> tuple[QueuedJob, dict[str, _ReplicaState]] | None:
        """A job that can start, and where. Requeued ones go first, then tenants that run fewest."""
        for name in sorted(self._queues, key=lambda it: (it.is_new, self._running[it.tenant])):
            if candidates := self._replicas_with_room(name.tenant):
                self._queues[name] = self._queues.pop(name)  # round robin among equals
                return self._queues[name][0], candidates
        return None

    def _replicas_with_room(self, tenant: str) -> dict[str, _ReplicaState]:
        """Those with a free slot; or else those that would preempt for this tenant."""
        # `other_jobs` may be stale, and only sending a job finds out. So it bars no replica.
        slots = self._max_batch
        usable = {name: replica for name, replica in self.replicas.items() if not replica.paused}
        if free := {name: replica for name, replica in usable.items() if replica.own_jobs < slots}:
            return free
        return {name: it for name, it in usable.items() if has_room(it.tenants, tenant, slots)}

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
        queues = [queue for name, queue in self._queues.items() if name.is_new]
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

    def _dequeue(self, queued: QueuedJob) -> asyncio.Future[str]:
        name = _queue_name(queued)
        self._queues[name].remove(queued)
        if not self._queues[name]:
            del self._queues[name]
        return self.waiting.pop(queued)


def _queue_name(queued: QueuedJob) -> _QueueName:
    return _QueueName(not queued.requeued, queued.job.tenant)
