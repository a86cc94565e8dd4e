"""Continuing a job when its replica is lost, and finding the job that is to blame.

All jobs of a lost replica go on at once. Those that lose the next one too are quarantined: they go
on one at a time, so that a job which kills replicas is the only one to fail.
"""

import asyncio
import hashlib
import pickle
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any, Protocol

from cachetools import TTLCache

from serve_app.errors import ReplicaLostError
from serve_app.types import Job, ModelCard, Progress, RequestRecord

_LOSSES_TO_QUARANTINE = 2
_TOKENS_TO_LEAVE_QUARANTINE = 16
_MAX_LOSSES_WITHOUT_A_TOKEN = 3
_MAX_LOSSES = 10
_MAX_BANNED_JOBS = 4096
_BAN_S = 600  # clients retry a 503 by themselves


class Replicas(Protocol):
    """All replicas of one model, and the queue in front of them."""

    card: ModelCard
    max_batch: int

    def generate(self, job: Job, requeued: bool) -> AsyncGenerator[Progress]:
        """A job that is `requeued` was accepted before, and is not refused for a full queue."""
        ...

    async def status(self) -> dict[str, Any]: ...


class Failover:
    """One model's retry policy: it resends jobs that lose their replica, and bans a poison job."""

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self._quarantine = asyncio.Lock()
        self._banned: TTLCache[bytes, None] = TTLCache(_MAX_BANNED_JOBS, _BAN_S)

    async def reports(
        self, job: Job, tokens_so_far: Callable[[], list[int]], record: RequestRecord
    ) -> AsyncGenerator[Progress]:
        """The job's reports, from as many replicas as it takes."""
        if self._banned and _fingerprint(job) in self._banned:
            raise self._refusal()
        recent_losses = 0  # since it last ran for long enough to leave quarantine
        losses_without_a_token = 0
        for attempt in range(_MAX_LOSSES):
            try:
                async with AsyncExitStack() as quarantine:
                    if recent_losses >= _LOSSES_TO_QUARANTINE:
                        await quarantine.enter_async_context(self._quarantine)
                    remainder = replace(job, generated=tokens_so_far())
                    requeued = attempt > 0
                    new_tokens = 0
                    async with aclosing(self.replicas.generate(remainder, requeued)) as reports:
                        async for progress in reports:
                            new_tokens += len(progress.tokens)
                            if new_tokens:
                                losses_without_a_token = 0
                            if recent_losses and new_tokens >= _TOKENS_TO_LEAVE_QUARANTINE:
                                recent_losses = 0
                                await quarantine.aclose()
                            yield progress
                return
            except ReplicaLostError:
                record.failovers += 1
                recent_losses += 1
                losses_without_a_token += 1
                if losses_without_a_token >= _MAX_LOSSES_WITHOUT_A_TOKEN:
                    break
        self._banned[_fingerprint(job)] = None
        raise self._refusal()

    def _refusal(self) -> ReplicaLostError:
        error = ReplicaLostError(
            f"Replicas of {self.replicas.card.name!r} keep dying on this request."
        )
        error.retry_after_s = _BAN_S
        return error


def _fingerprint(job: Job) -> bytes:
    """The same for a request that is sent again, which gets another seed."""
    unseeded = replace(job, sampling=replace(job.sampling, seed=None), media={})
    return hashlib.sha256(repr(unseeded).encode() + pickle.dumps(job.media)).digest()
