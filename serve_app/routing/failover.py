"""Continuing a job when its replica is lost, and finding the job that is to blame.

All jobs of a lost replica go on at once. Those that lose the next one too are suspects, and go on
one at a time, so that a job which kills replicas is the only one to fail.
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

_LOSSES_OF_A_SUSPECT, _TOKENS_THAT_CLEAR = 2, 16
_MAX_LOSSES_WITHOUT_A_TOKEN, _MAX_LOSSES = 3, 10
_BAN_S = 600  # clients retry a 503 by themselves


class Replicas(Protocol):
    """All replicas of one model, and the queue in front of them."""

    card: ModelCard
    max_batch: int

    def generate(self, job: Job, again: bool) -> AsyncGenerator[Progress]:
        """With `again`, the job was accepted before, and is not refused for a full queue."""
        ...

    async def status(self) -> dict[str, Any]: ...


class Failover:
    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self._trial = asyncio.Lock()
        self._banned: TTLCache[bytes, None] = TTLCache(4096, _BAN_S)

    async def reports(
        self, job: Job, tokens_so_far: Callable[[], list[int]], call: RequestRecord
    ) -> AsyncGenerator[Progress]:
        if self._banned and _identity(job) in self._banned:
            raise self._refusal()
        recent = fruitless = 0  # losses since it was last cleared, and since its last token
        for losses in range(_MAX_LOSSES):
            try:
                async with AsyncExitStack() as trial:
                    if recent >= _LOSSES_OF_A_SUSPECT:
                        await trial.enter_async_context(self._trial)
                    rest, tokens = replace(job, generated=tokens_so_far()), 0
                    async with aclosing(self.replicas.generate(rest, losses > 0)) as reports:
                        async for progress in reports:
                            tokens += len(progress.tokens)
                            fruitless = 0 if tokens else fruitless
                            if recent and tokens >= _TOKENS_THAT_CLEAR:
                                recent = 0
                                await trial.aclose()
                            yield progress
                return
            except ReplicaLostError:
                call.failovers += 1
                recent, fruitless = recent + 1, fruitless + 1
                if fruitless >= _MAX_LOSSES_WITHOUT_A_TOKEN:
                    break
        self._banned[_identity(job)] = None
        raise self._refusal()

    def _refusal(self) -> ReplicaLostError:
        error = ReplicaLostError(
            f"Replicas of {self.replicas.card.name!r} keep dying on this request."
        )
        error.retry_after_s = _BAN_S
        return error


def _identity(job: Job) -> bytes:
    """The same for a request that is sent again, which gets another seed."""
    unseeded = replace(job, sampling=replace(job.sampling, seed=None), media={})
    return hashlib.sha256(repr(unseeded).encode() + pickle.dumps(job.media)).digest()
