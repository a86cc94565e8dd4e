"""The model deployment: one engine in each replica."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.deployments.gpus import pin_to_assigned_gpus
from serve_app.deployments.grammars import GrammarCompiler
from serve_app.errors import naming_model
from serve_app.types import Job, Progress


class ModelReplica:
    async def __init__(self, spec: ModelSpec, tokenizer: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        gpu_ids = pin_to_assigned_gpus()
        # Imported here, so that only model replicas load the kernels.
        from serve_app.engine.loop import EngineLoop
        from serve_app.runners.loading import load_engine

        with naming_model(spec.card.name):
            engine = await asyncio.to_thread(load_engine, spec)
        self._loop = EngineLoop(engine)
        self._grammars = GrammarCompiler(spec.card, tokenizer)
        self._identity = {
            "id": serve.get_replica_context().replica_id.unique_id,
            "node": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
            "device": engine.runner.device,
            "gpu_ids": gpu_ids,
            "runner": engine.runner.name,
        }

    async def generate(self, job: Job) -> AsyncGenerator[Progress]:
        yield Progress()  # tells the ingress that the job has left its queue
        grammar = await self._grammars.compile(job) if job.grammar else None
        async with aclosing(self._loop.stream(job, grammar)) as reports:
            async for progress in reports:
                yield progress

    async def record_routing_stats(self) -> dict[str, Any]:
        """This replica's entry in /status. Ray runs this hook even while the replica is full."""
        scheduler = self._loop.engine.scheduler
        return self._identity | {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "kv_blocks_held": scheduler.pool.held,
            "kv_blocks": scheduler.pool.count,
        }

    async def check_health(self) -> None:
        if not self._loop.alive:
            raise RuntimeError("the engine's thread has died")
