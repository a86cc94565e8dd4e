"""The ingress's handle on one model's replicas, and the queue in front of them."""

from collections.abc import AsyncGenerator
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.deployments.autoscaling import autoscaling_config
from serve_app.deployments.status import deployment_status
from serve_app.errors import OverloadedError, ReplicaLostError, UnavailableError, first_line
from serve_app.types import Job, Progress


class ReplicaPool:
    """A replica accepts `max_batch` jobs. Ray holds the others here, until any replica has room."""

    def __init__(self, spec: ModelSpec, handle: DeploymentHandle[Any]) -> None:
        self.card, self._config = spec.card, spec.config
        self.max_batch = spec.config.max_batch
        self._least_replicas = autoscaling_config(spec.config).min_replicas or 1
        self._handle = handle
        self._generate: Any = handle.options(method_name="generate", stream=True)
        # As an actor call: Serve's quicker gRPC path refuses messages above 4 MiB.
        self._generate_large: Any = self._generate.options(_by_reference=True)
        self._queued = self._accepted = 0

    async def generate(self, job: Job, again: bool) -> AsyncGenerator[Progress]:
        # A burst counts as queued for a moment, though a replica has room for it.
        room = max(0, self._least_replicas * self.max_batch - self._accepted)
        if self._queued >= self._config.max_queue + room and not again:
            raise OverloadedError(f"The queue of {self.card.name!r} is full; try again shortly.")
        large = job.media or job.sampling.score_prompt or len(job.prompt) > 500_000
        reports = (self._generate_large if large else self._generate).remote(job)
        accepted = False
        self._queued += 1
        try:
            async for progress in reports:
                if not accepted:
                    accepted = True
                    self._queued, self._accepted = self._queued - 1, self._accepted + 1
                yield progress
        except RayActorError as error:
            raise ReplicaLostError(
                f"Replicas of {self.card.name!r} keep dying on this request."
            ) from error
        except (RayError, RayServeException) as error:
            problem = f"No replica of {self.card.name!r} could answer: {first_line(error)}"
            raise UnavailableError(problem) from error
        finally:
            self._queued -= not accepted
            self._accepted -= accepted
            reports.cancel()  # Ray does not, when the caller goes away

    async def status(self) -> dict[str, Any]:
        status = await deployment_status(self._handle.app_name, self._handle.deployment_name)
        return status | {"queued": self._queued}
