"""The ingress's handle on one model's replicas."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.deployments import ray_internals
from serve_app.deployments.metrics import StreamMetrics
from serve_app.deployments.router import RoutedJob
from serve_app.deployments.status import DeploymentMonitor
from serve_app.errors import ReplicaLostError, RequestError, UnavailableError, first_line
from serve_app.routing.ticks import with_ticks
from serve_app.types import Job, Progress

_TICK_S = 0.5
_RETRY_AFTER_S = 10
_LARGE_PROMPT_TOKENS = 500_000
_MANY_INPUTS = 100  # so many vectors of 8,192 numbers are 3 MiB


class ReplicaPool:
    """One model's replicas, behind Ray's handle. It watches each job's wait, and its stream."""

    def __init__(self, spec: ModelSpec, handle: DeploymentHandle[Any]) -> None:
        self.spec = spec
        self.card = spec.card
        self.max_batch = spec.config.max_batch
        self._limits = spec.limits
        self._monitor = DeploymentMonitor(handle.app_name, handle.deployment_name)
        self._metrics = StreamMetrics(spec.card.name)
        self._generate: Any = handle.options(method_name="generate", stream=True)
        self._generate_large = ray_internals.with_large_messages(self._generate)
        self._queued: set[RoutedJob] = set()  # no replica has reported on these yet

    async def generate(self, job: Job, requeued: bool) -> AsyncGenerator[Progress]:
        routed = RoutedJob(job, requeued)
        method = self._generate_large if _has_large_messages(job) else self._generate
        response = method.remote(job, routed=routed)
        self._queued.add(routed)
        has_ended = False

        def end(replica_lost: bool = False) -> None:
            self._queued.discard(routed)
            if not has_ended:
                response.cancel()  # Ray does not, when the caller goes away
                routed.cancel_on_replica()  # nor here, if the replica accepted it a moment ago
            routed.release(replica_lost)

        loop = asyncio.get_running_loop()
        try:
            async with aclosing(self._watched(response, routed)) as reports:
                async for progress in reports:
                    has_ended = progress.is_last
                    # A caller that stops reading must not keep its slot on the replica.
                    slow_reader_timer = loop.call_later(self._limits.slow_reader_s, end)
                    try:
                        yield progress
                    finally:
                        slow_reader_timer.cancel()
                    if response.cancelled():
                        raise RequestError("The client has stopped reading its answer.")
        except (RayActorError, ReplicaLostError) as error:
            end(replica_lost=True)
            self._metrics.count_failover()
            raise ReplicaLostError(f"A replica of {self.card.name!r} was lost.") from error
        except (RayError, RayServeException) as error:
            deployment = await self._monitor.fetch()
            raise self._unavailable(deployment.error or first_line(error)) from error
        finally:
            end()

    async def status(self) -> dict[str, Any]:
        return await self._monitor.status() | {"queued": len(self._queued)}

    async def _watched(self, response: Any, routed: RoutedJob) -> AsyncGenerator[Progress]:
        """The job's reports. Raises if it waits too long for a replica, or that falls silent."""
        # Counted in ticks, so that a pause of this process is not held against a replica.
        waited_s = 0.0
        silent_s = 0.0
        last_tokens_at: float | None = None
        async with aclosing(with_ticks(response, _TICK_S)) as reports:
            async for progress in reports:
                if progress is not None:
                    self._queued.discard(routed)
                    silent_s = 0
                    if progress.tokens:
                        now = time.monotonic()
                        if last_tokens_at is not None:
                            self._metrics.observe_tokens(len(progress.tokens), now - last_tokens_at)
                        last_tokens_at = now
                        routed.answer += progress.tokens
                    yield progress
                elif routed.replica is None:
                    waited_s += _TICK_S
                    silent_s = 0
                    await self._check_wait(waited_s, routed)
                else:
                    silent_s += _TICK_S
                    if silent_s >= self._limits.stall_s:
                        await _kill_stalled(routed.actor_name)
                        raise ReplicaLostError("It has stalled.")

    async def _check_wait(self, waited_s: float, routed: RoutedJob) -> None:
        deployment = await self._monitor.recent()
        if deployment.state == "failed" and not routed.requeued:
            raise self._unavailable(deployment.error)
        if waited_s >= self._limits.queue_s:
            raise self._unavailable(f"after {waited_s:g} s, {deployment.wait_reason}")

    def _unavailable(self, reason: str | None) -> UnavailableError:
        error = UnavailableError(f"No replica of {self.card.name!r} could answer: {reason}")
        error.retry_after_s = _RETRY_AFTER_S
        return error


def _has_large_messages(job: Job) -> bool:
    """Whether the job, or a report on it, may be too large for Serve's quicker gRPC path."""
    is_long = len(job.prompt) > _LARGE_PROMPT_TOKENS or len(job.inputs) > _MANY_INPUTS
    return is_long or bool(job.media) or job.sampling.score_prompt


async def _kill_stalled(actor_name: str) -> None:
    """Ray would wait for a frozen replica to drain, with its GPU still reserved."""
    with suppress(ValueError):  # it is dead already
        await asyncio.to_thread(ray_internals.kill_replica, actor_name)
        logging.getLogger("ray.serve").warning("Killed %s, which had stalled", actor_name)
