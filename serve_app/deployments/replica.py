"""The model deployment: one engine in each replica."""

import asyncio
import gc
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import aclosing
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.deployments import bundling
from serve_app.deployments.adapters import AdapterLoader
from serve_app.deployments.grammars import GrammarCompiler
from serve_app.deployments.metrics import watch_replica
from serve_app.deployments.resources import pin_to_assigned_gpus
from serve_app.deployments.tokenizer import RemoteTokenizer
from serve_app.errors import UnavailableError, naming_model
from serve_app.heap import return_free_memory
from serve_app.planning.machine import thread_count, usable_cores
from serve_app.routing.bundles import Address, Numbered, Outbox
from serve_app.shares import has_room
from serve_app.types import Job, Progress


class ModelReplica:
    """One process that serves a model: its engine, its grammar compiler and its counters."""

    async def __init__(  # type: ignore[misc]
        self, key: str, spec: ModelSpec, handle: DeploymentHandle[Any]
    ) -> None:
        gpu_ids = pin_to_assigned_gpus()
        gc.freeze()  # or each collection would walk all of Ray's modules, while a request waits
        # Imported here, so that only model replicas load the kernels.
        from serve_app.assemble import load_engine
        from serve_app.engine.loop import EngineLoop

        name = spec.card.name
        self._limits = spec.limits
        self._max_batch = spec.config.max_batch
        self._jobs_by_tenant = Counter[str]()
        tokenizer = RemoteTokenizer(handle, key, spec)
        with naming_model(name):
            engine, _ = await asyncio.gather(
                asyncio.to_thread(load_engine, spec), tokenizer.check()
            )
        gc.freeze()
        return_free_memory()
        has_every_core = thread_count(spec.engine_config) >= usable_cores()
        self._loop = EngineLoop(engine, engine.runner.device == "cpu" and has_every_core)
        self._loop.failure.add_done_callback(_exit_after_failure)
        engine.runner.lost.add_done_callback(_exit_after_failure)  # a GPU would wait for its ranks
        self._grammars = GrammarCompiler(spec.card, tokenizer)
        self._adapters = AdapterLoader(self._loop)
        self._identity = {
            "id": serve.get_replica_context().replica_id.unique_id,
            "node": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
            "device": engine.runner.device,
            "gpu_ids": gpu_ids,
            "runner": engine.runner.name,
        }
        self._totals = Counter(prompt_tokens=0, cached_tokens=0, generated_tokens=0)
        self._watching = watch_replica(name, self._load, engine.runner.fast_paths)

    async def generate(self, job: Job, address: Address) -> AsyncGenerator[list[Numbered]]:
        """Yields those of the job's reports that do not go to `address` in a bundle.

        An empty list turns the job away: other ingresses have filled this replica.
        """
        if not has_room(self._jobs_by_tenant, job.tenant, self._max_batch):
            yield []
            return
        self._jobs_by_tenant[job.tenant] += 1
        direct: asyncio.Queue[list[Numbered] | None] = asyncio.Queue()
        outbox = bundling.outbox_to(address, direct.put_nowait)
        reporting = asyncio.create_task(self._report(job, outbox))
        reporting.add_done_callback(lambda _: self._free_slot(job))
        reporting.add_done_callback(lambda _: direct.put_nowait(None))
        beating = asyncio.create_task(self._send_heartbeats(outbox))
        try:
            while items := await direct.get():
                yield items
            await reporting
        finally:
            beating.cancel()
            reporting.cancel()

    async def record_routing_stats(self) -> dict[str, Any]:
        """This replica's entry in /status. Ray runs this hook even while the replica is full."""
        engine = self._loop.engine
        drafts = {
            "drafted_tokens": engine.num_draft_tokens,
            "accepted_tokens": engine.num_accepted_tokens,
        }
        paths = {"fast_paths": dict(engine.runner.fast_paths)}  # an adapter brings more
        return self._identity | paths | self._load() | dict(self._totals) | drafts

    async def check_health(self) -> None:
        if fault := self._fault():
            raise RuntimeError(fault)

    async def _report(self, job: Job, outbox: Outbox) -> None:
        try:
            async with self._adapters.loaded(job), aclosing(self._compute(job)) as reports:
                async for progress in reports:
                    outbox.send(progress, directly=progress.is_last)
        except UnavailableError as error:
            outbox.send(Progress(error=error), directly=True)

    def _free_slot(self, job: Job) -> None:
        self._jobs_by_tenant -= Counter([job.tenant])  # unlike `[tenant] -= 1`, this drops zeros

    async def _send_heartbeats(self, outbox: Outbox) -> None:
        """Without them, the ingress moves a job that has been silent for `stall_s`."""
        while True:
            count = outbox.count
            await asyncio.sleep(self._limits.stall_s / 4)
            if outbox.count == count and not self._fault():
                outbox.send(Progress())

    async def _compute(self, job: Job) -> AsyncGenerator[Progress]:
        if not job.prompt:  # it only asks whether this replica is ready
            yield Progress(finish_reason="stop")
            return
        accepted_at = time.monotonic()
        grammar = await self._grammars.compile(job) if job.grammar else None
        has_begun = False
        async with aclosing(self._loop.stream(job, grammar)) as reports:
            async for progress in reports:
                self._totals["generated_tokens"] += len(progress.tokens)
                if not has_begun and (progress.tokens or progress.is_last):
                    has_begun = True
                    progress.prefill_s = time.monotonic() - accepted_at
                    self._totals["prompt_tokens"] += len(job.prompt)
                    self._totals["cached_tokens"] += progress.cached_tokens
                yield progress

    def _load(self) -> dict[str, int]:
        scheduler = self._loop.engine.scheduler
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "kv_blocks_held": scheduler.pool.held,
            "kv_blocks": scheduler.pool.count,
        }

    def _fault(self) -> str | None:
        if self._loop.step_age_s > self._limits.step_s:
            return f"one step of the engine has taken over {self._limits.step_s:g} s"
        return None


def _exit_after_failure(failure: asyncio.Future[BaseException] | Future[BaseException]) -> None:
    """A dead replica's jobs fail over at once, and Ray starts another with a fresh device."""
    logging.getLogger("ray.serve").critical(
        "This replica can no longer compute, so it exits", exc_info=failure.result()
    )
    os._exit(1)
