"""The ingress's handle on one model's replicas. It watches each job's wait, and its stream."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.deployments.metrics import StreamMetrics
from serve_app.deployments.router import Slip
from serve_app.deployments.status import DeploymentWatch, kill_replica
from serve_app.errors import ReplicaLostError, RequestError, UnavailableError, first_line
from serve_app.routing.ticks import with_ticks
from serve_app.types import Job, Progress

_TICK_S = 0.5
_RETRY_AFTER_S = 10


class ReplicaPool:
    def __init__(self, spec: ModelSpec, handle: DeploymentHandle[Any]) -> None:
        self.card, self.max_batch, self._limits = spec.card, spec.config.max_batch, spec.limits
        self._watch = DeploymentWatch(handle.app_name, handle.deployment_name)
        self._metrics = StreamMetrics(spec.card.name)
        self._generate: Any = handle.options(method_name="generate", stream=True)
        # As an actor call: by default, Serve's quicker gRPC path refuses messages above 4 MiB.
        self._generate_large: Any = self._generate.options(_by_reference=True)
        self._queued: set[Slip] = set()

    async def generate(self, job: Job, again: bool) -> AsyncGenerator[Progress]:
        large = job.media or job.sampling.score_prompt or len(job.prompt) > 500_000
        slip = Slip(job, again)
        call = (self._generate_large if large else self._generate).remote(job, slip=slip)
        self._queued.add(slip)

        def end(lost: bool = False) -> None:
            self._queued.discard(slip)
            call.cancel()  # Ray does not, when the caller goes away
            if slip.result:  # nor here, if the replica accepted it a moment ago
                slip.result.cancel()
            slip.hand_back(lost)

        loop = asyncio.get_running_loop()
        try:
            async with aclosing(self._watched(call, slip)) as reports:
                async for progress in reports:
                    # A caller that stops reading must not keep its place on the replica.
                    patience = loop.call_later(self._limits.slow_reader_s, end)
                    try:
                        yield progress
                    finally:
                        patience.cancel()
                    if call.cancelled():
                        raise RequestError("The client has stopped reading its answer.")
        except (RayActorError, ReplicaLostError) as error:
            end(lost=True)
            self._metrics.lost()
            raise ReplicaLostError(f"A replica of {self.card.name!r} was lost.") from error
        except (RayError, RayServeException) as error:
            raise self._unavailable((await self._watch.now()).error or first_line(error)) from error
        finally:
            end()

    async def status(self) -> dict[str, Any]:
        return await self._watch.status() | {"queued": len(self._queued)}

    async def _watched(self, call: Any, slip: Slip) -> AsyncGenerator[Progress]:
        # Counted in ticks, so that a pause of this process is not held against a replica.
        waited_s = silent_s = token_at = 0.0
        async with aclosing(with_ticks(call, _TICK_S)) as reports:
            async for progress in reports:
                if progress is not None:
                    self._queued.discard(slip)
                    silent_s = 0
                    if progress.tokens:
                        before, token_at = token_at, time.monotonic()
                        if before:
                            self._metrics.tokens_came(len(progress.tokens), token_at - before)
                        slip.answer += progress.tokens
                    yield progress
                elif slip.replica is None:
                    waited_s, silent_s = waited_s + _TICK_S, 0
                    await self._check_wait(waited_s, slip)
                elif (silent_s := silent_s + _TICK_S) >= self._limits.stall_s:
                    await kill_replica(slip.actor)
                    raise ReplicaLostError("It has stalled.")

    async def _check_wait(self, waited_s: float, slip: Slip) -> None:
        deployment = await self._watch.recent()
        if deployment.state == "failed" and not slip.again:
            raise self._unavailable(deployment.error)
        if waited_s >= self._limits.queue_s:
            raise self._unavailable(f"after {waited_s:g} s, {deployment.obstacle}")

    def _unavailable(self, reason: str | None) -> UnavailableError:
        error = UnavailableError(f"No replica of {self.card.name!r} could answer: {reason}")
        error.retry_after_s = _RETRY_AFTER_S
        return error
