"""The ingress's handle on one model's replicas."""

import logging
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.deployments import ray_internals
from serve_app.deployments.job_call import TICK_S, JobCall
from serve_app.deployments.metrics import StreamMetrics
from serve_app.deployments.router import RoutedJob
from serve_app.deployments.status import DeploymentMonitor
from serve_app.errors import ReplicaLostError, UnavailableError, first_line
from serve_app.routing.dispatcher import Dispatcher
from serve_app.types import Job, Progress, SamplingParams

_OBSERVATION_S = 0.25  # an observation costs as much as the rest of a report's way
_KILL_S = 5.0
_RETRY_AFTER_S = 10
_LARGE_PROMPT_TOKENS = 500_000
_MANY_INPUTS = 100  # so many vectors of 8,192 numbers are 3 MiB


class ReplicaPool:
    """One model's replicas, behind Ray's handle. It watches each job's wait, and its stream."""

    def __init__(self, spec: ModelSpec, handle: DeploymentHandle[Any]) -> None:
        self.card = spec.card
        self.max_batch = spec.config.max_batch
        self._limits = spec.limits
        self._monitor = DeploymentMonitor(handle.app_name, handle.deployment_name)
        self._metrics = StreamMetrics(spec.card.name)
        self._generate: Any = handle.options(method_name="generate", stream=True)
        self._generate_large = ray_internals.with_large_messages(self._generate)
        self._jobs: set[RoutedJob] = set()
        self._dispatcher: Dispatcher | None = None  # the router's, once a job has reached that

    @property
    def queued(self) -> int:
        return sum(routed.cancel_on_replica is None for routed in self._jobs)

    def count_replicas(self) -> int:
        return len(self._dispatcher.replicas) if self._dispatcher else 0

    async def close(self) -> None:
        await self._generate.shutdown_async()

    async def wake(
        self, adapter: str | None = None, adapters: Mapping[str, Any] | None = None
    ) -> None:
        """Wait for a replica, and for it to have the adapter, with a job that has no prompt."""
        job = Job([], SamplingParams(), adapter=adapter, adapters=adapters or {})
        async with aclosing(self.generate(job, requeued=False)) as reports:
            async for progress in reports:
                if progress.error:
                    raise progress.error

    async def generate(
        self, job: Job, requeued: bool, waited_s: float = 0
    ) -> AsyncGenerator[Progress]:
        """`waited_s` is the part of `limits.queue_s` that the job has used up elsewhere."""
        routed = RoutedJob(job, requeued, on_routing=partial(setattr, self, "_dispatcher"))
        method = self._generate_large if _has_large_messages(job) else self._generate
        call = JobCall(method, routed, self._limits.slow_reader_s)
        self._jobs.add(routed)
        # Counted in ticks, so that a pause of this process is not held against a replica.
        waited_s -= waited_s % TICK_S
        silent_s = 0.0
        cold_start_s = waited_s
        pace = _Pace(self._metrics)
        try:
            while not call.is_over:
                if (progress := await call.next()) is not None:
                    silent_s = 0
                    if not routed.answer and (progress.tokens or progress.is_last):
                        progress.replica = routed.replica or ""
                        progress.cold_start_s = cold_start_s
                    routed.answer += progress.tokens
                    pace.add(progress)
                    yield progress
                elif routed.replica is None:
                    waited_s += TICK_S
                    cold_start_s += 0 if self.count_replicas() else TICK_S
                    silent_s = 0
                    await self._check_wait(waited_s, routed)
                else:
                    silent_s += TICK_S
                    if silent_s > self._limits.stall_s:
                        await _kill_stalled(routed.actor_name)
                        raise ReplicaLostError("It has stalled.")
        except (RayActorError, ReplicaLostError) as error:
            call.end(replica_lost=True)
            self._metrics.count_failover()
            raise ReplicaLostError(f"A replica of {self.card.name!r} was lost.") from error
        except (RayError, RayServeException) as error:
            deployment = await self._monitor.fetch()
            raise self._unavailable(deployment.error or first_line(error)) from error
        finally:
            self._jobs.discard(routed)
            call.end()

    async def status(self) -> dict[str, Any]:
        return await self._monitor.status() | {"queued": self.queued}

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


class _Pace:
    """Observes the time between one answer's tokens, over a few of its reports at a time."""

    def __init__(self, metrics: StreamMetrics) -> None:
        self._metrics = metrics
        self._since: float | None = None
        self._tokens = 0

    def add(self, progress: Progress) -> None:
        if not progress.tokens:
            return
        now = time.monotonic()
        if self._since is None:
            self._since = now
            return
        self._tokens += len(progress.tokens)
        if now - self._since >= _OBSERVATION_S or progress.is_last:
            self._metrics.observe_tokens(self._tokens, now - self._since)
            self._since = now
            self._tokens = 0


def _has_large_messages(job: Job) -> bool:
    """Whether the job, or a report on it, may be too large for Serve's quicker gRPC path."""
    is_long = len(job.prompt) > _LARGE_PROMPT_TOKENS or len(job.inputs) > _MANY_INPUTS
    return is_long or bool(job.media) or job.sampling.score_prompt


async def _kill_stalled(actor_name: str) -> None:
    """Ray would wait for a frozen replica to drain, with its GPU still reserved."""
    with suppress(ValueError, TimeoutError):  # it is dead already, or Ray's head does not answer
        await ray_internals.kill_replica(actor_name, _KILL_S)
        logging.getLogger("ray.serve").warning("Killed %s, which had stalled", actor_name)
