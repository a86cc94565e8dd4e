"""The manager's work on Ray: it starts and stops revisions, and tells the ingresses."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from serve_app.deployments.applications import Applications
from serve_app.deployments.pool import ReplicaPool
from serve_app.deployments.status import DeploymentMonitor
from serve_app.deployments.tokenizer import RemoteTokenizer, TokenizerHandles
from serve_app.errors import RequestError, SetupError, naming_model
from serve_app.planning.eviction import Resources
from serve_app.registry.models import State
from serve_app.registry.reports import SYNC_PERIOD_S, Report
from serve_app.registry.residency import Phase, Residency, Resident
from serve_app.registry.revision import Revision

_STEP_S = 0.25
_SETTLED_STEP_S = 10.0  # each step asks Serve's controller, which takes a core from the models
_log = logging.getLogger("ray.serve")


class Catalog(NamedTuple):
    """All that an ingress needs to know of the models."""

    version: int
    revisions: list[Revision]  # those that new requests get
    phases: Mapping[str, Phase]  # by key, also of those that are on their way in or out
    applications: Applications


class RayHost:
    """Carries out what `Residency` decides. `on_publish` gets each new state first."""

    def __init__(
        self, room: Resources, tokenizers: TokenizerHandles, on_publish: Callable[[State], None]
    ) -> None:
        self.applications = Applications.of_this_replica(tokenizers)
        self._residency = Residency(room)
        self._tokenizers = tokenizers
        self._on_publish = on_publish
        self._served: list[Revision] = []
        self._catalog = Catalog(0, [], {}, self.applications)
        self._stepping = asyncio.Lock()  # no ingress hears of a step before Ray has
        self._stepped = asyncio.Event()
        self._has_work = asyncio.Event()
        self._reported = asyncio.Event()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_STEP_S)
            if self._residency.is_settled:
                self._has_work.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_work.wait(), _SETTLED_STEP_S)
            try:
                await self._step()
            except Exception:  # such as a restart of Serve's controller
                _log.exception("The models' replicas could not be looked after")

    def record(self, report: Report) -> None:
        self._residency.reports.record(report)
        self._reported.set()
        if not self._residency.is_settled:
            self._has_work.set()

    async def catalog_after(self, version: int) -> Catalog | None:
        """None after a step that changed nothing, or a while, so that the caller reports again."""
        if version == self._catalog.version:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stepped.wait(), SYNC_PERIOD_S)
        return None if version == self._catalog.version else self._catalog

    async def publish(self, state: State) -> None:
        self._on_publish(state)
        self._served = list(state.served.values())
        await self._serve()
        version = self._catalog.version
        while not self._residency.reports.agree_on(version):
            self._reported.clear()
            with suppress(TimeoutError):  # an ingress that has died is forgotten in time
                await asyncio.wait_for(self._reported.wait(), SYNC_PERIOD_S)

    def dismiss(self, revision: Revision) -> None:
        resident = self._residency.residents[revision.key]
        if resident.may_leave and resident.phase == "open":
            resident.is_dismissed = True
            self._has_work.set()

    async def retry_failed(self) -> None:
        await self._step()  # to know which they are
        for resident in self._residency.residents.values():
            resident.is_dismissed |= resident.replicas.has_failed
        self._has_work.set()

    async def failure_at_start(self, revision: Revision) -> str | None:
        """Wait until a revision that was deployed at the start has all its replicas, or fails."""
        handle = self.applications.handle(revision)
        monitor = DeploymentMonitor(handle.app_name, handle.deployment_name)
        while self._is_deployed(revision):
            snapshot = await monitor.fetch()
            is_settled = snapshot.error or len(snapshot.actor_names) >= snapshot.replicas_wanted
            # A large load can starve the controller, whose silence says nothing of the model.
            if is_settled and snapshot.state != "unknown":
                return snapshot.error
            await asyncio.sleep(_STEP_S)
        return None

    async def without_chat_template(self) -> list[str]:
        """The names of the models that chat, and have only plain labels to do it with."""
        names = []
        for revision in self._served:
            card = revision.spec.card
            if card.task == "generate" and not card.encoder_decoder:
                with suppress(RequestError):  # a broken tokenizer is reported elsewhere
                    if not (await self._tokenizer(revision).call("info"))["chat_template"]:
                        names.append(revision.name)
        return names

    def _tokenizer(self, revision: Revision) -> RemoteTokenizer:
        return RemoteTokenizer(self._tokenizers.of(revision.spec), revision.key, revision.spec)

    async def _load(self, revision: Revision, adapters: list[str]) -> None:
        """Wait for a replica that has these adapters. Raises SetupError if none comes."""
        pool = ReplicaPool(revision.spec, self.applications.handle(revision))
        try:
            await pool.wake()
            for adapter in adapters:
                await pool.wake(adapter, revision.adapters)
        except RequestError as error:
            raise SetupError(str(error)) from None
        finally:
            await pool.close()

    @asynccontextmanager
    async def trial(self, revision: Revision, predecessor: Revision | None) -> AsyncIterator[None]:
        await self._check_tokenizer(revision)
        await self._step()  # to know which have failed
        async with self._stepping:
            resident = self._residency.add(revision)
            resident.trials += 1
        old = self._residency.residents.get(predecessor.key) if predecessor else None
        try:
            known = predecessor.adapters if predecessor and old is resident else {}
            adapters = [adapter for adapter in revision.adapters if adapter not in known]
            is_new = old is not resident and (old is not None or revision.starts_awake)
            if is_new or resident.replicas.has_failed or (old and adapters):
                await self._try(resident, revision, old, adapters)
            yield
        finally:
            resident.trials -= 1
            if old and old.retired_at is None:
                old.is_displaced = False
            await self._serve()

    async def _check_tokenizer(self, revision: Revision) -> None:
        try:
            with naming_model(revision.name):
                await self._tokenizer(revision).check()
        except SetupError:
            await self._tokenizers.forget([revision.key])  # so that another try reads it again
            raise

    async def _try(
        self, resident: Resident, revision: Revision, old: Resident | None, adapters: list[str]
    ) -> None:
        if resident.replicas.has_failed:
            resident.revision = revision
            resident.is_dismissed = True
        if old and old is not resident and not old.may_leave:
            old.is_displaced = self._residency.needs_room_of(resident, old)
        limit_s = revision.spec.limits.queue_s
        try:
            async with asyncio.timeout(limit_s):
                while resident.is_dismissed or not self._is_deployed(revision):
                    self._residency.want(resident)
                    self._has_work.set()
                    await self._stepped.wait()
        except TimeoutError:
            problem = f"after {limit_s:g} s, other models still have its room"
            raise SetupError(f"model {revision.name!r}: {problem}") from None
        await self._load(revision, adapters)

    def _is_deployed(self, revision: Revision) -> bool:
        return self._catalog.phases.get(revision.key) in ("open", "closed")

    async def _serve(self) -> None:
        async with self._stepping:
            self._residency.serve(self._served)
        await self._step()
        self._has_work.set()

    async def _step(self) -> None:
        residency = self._residency
        async with self._stepping:
            before = list(residency.residents)
            actions = residency.step(await asyncio.to_thread(self.applications.observe, before))
            await asyncio.to_thread(self.applications.deploy, actions.deploy, self._tokenizers)
            await asyncio.to_thread(self.applications.delete, actions.delete)
            self._catalog = Catalog(
                residency.version, self._served, residency.phases, self.applications
            )
            forgotten = [key for key in before if key not in residency.residents]
        self._stepped.set()
        self._stepped = asyncio.Event()
        if forgotten:
            await self._tokenizers.forget(forgotten)
