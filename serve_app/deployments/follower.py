"""The ingress's client of the manager: it keeps the service's models as the manager has them."""

import asyncio
import itertools
import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.deployments import ray_internals
from serve_app.deployments.hosting import Catalog
from serve_app.deployments.managed import Connection, ManagedModel
from serve_app.deployments.manager_calls import answer_of, reaching_the_manager
from serve_app.deployments.metrics import start_at_zero
from serve_app.deployments.tokenizer import RemoteTokenizers, TokenizerHandles
from serve_app.errors import RequestError
from serve_app.registry.reports import Report
from serve_app.service import Service
from serve_app.weights.transfers import OnProgress

_RETRY_S = 0.5
_LISTING_S = 25.0  # it measures the models' files. A change has no limit: it may download them


class Follower:
    """Without a manager, it goes on serving the models that are open."""

    def __init__(
        self, manager: DeploymentHandle[Any], tokenizers: TokenizerHandles, is_on_loopback: bool
    ) -> None:
        self.is_on_loopback = is_on_loopback
        self.service = Service([], RemoteTokenizers({}), self)
        self._manager = ray_internals.with_large_messages(manager)
        self._tokenizers = tokenizers
        self._id = uuid.uuid4().hex
        self._report_numbers = itertools.count()
        self._version = 0
        self._connections: dict[str, Connection] = {}  # by key
        self._models: dict[str, ManagedModel] = {}  # by name

    async def start(self) -> None:
        """Returns once the service has its models."""
        while not self._version:
            await self._sync()
        self._following = asyncio.create_task(self._follow())

    async def describe(self) -> list[dict[str, Any]]:
        models: list[dict[str, Any]] = await answer_of(self._manager.describe.remote(), _LISTING_S)
        return list(await asyncio.gather(*map(self._with_state, models)))

    async def put(self, entry: Mapping[str, Any], on_progress: OnProgress) -> dict[str, Any]:
        with reaching_the_manager():
            async for item in self._manager.options(stream=True).put.remote(dict(entry)):
                if isinstance(item, RequestError):
                    raise item
                if isinstance(item, tuple):
                    on_progress(*item)
        return next((model for model in await self.describe() if model["name"] == item), {})

    async def remove(self, name: str, files: bool) -> None:
        await answer_of(self._manager.remove.remote(name, files), timeout_s=None)

    async def reload(self) -> dict[str, Any]:
        outcome: dict[str, Any] = await answer_of(self._manager.reload.remote(), timeout_s=None)
        return outcome

    async def sleep(self, name: str) -> None:
        await answer_of(self._manager.sleep.remote(name))

    async def _with_state(self, listed: dict[str, Any]) -> dict[str, Any]:
        model = self._models.get(listed["name"])
        status = await model.status() if model else {"state": "failed", "error": None}
        return listed | {"state": status["state"], "error": listed["error"] or status["error"]}

    async def _follow(self) -> None:
        while True:
            try:
                await self._sync()
            except Exception:  # this must never end: the ingress would drift from the others
                logging.getLogger("ray.serve").exception("The models could not be updated")
                await asyncio.sleep(_RETRY_S)

    async def _sync(self) -> None:
        try:
            catalog = await self._manager.sync.remote(self._report())
        except (RayError, RayServeException):  # Serve is starting another
            await asyncio.sleep(_RETRY_S)
            return
        if catalog:
            await self._apply(catalog)

    def _report(self) -> Report:
        uses = {key: connection.admission.use for key, connection in self._connections.items()}
        return Report(self._id, next(self._report_numbers), self._version, uses)

    def _report_now(self) -> None:
        with suppress(RayError, RayServeException):  # the next sync says the same
            self._manager.report.remote(self._report())

    async def _apply(self, catalog: Catalog) -> None:
        models: dict[str, ManagedModel] = {}
        for revision in catalog.revisions:
            if revision.key not in self._connections:
                connection = Connection(revision, self._tokenizers, self._report_now)
                self._connections[revision.key] = connection
            known = self._models.get(revision.name)
            connection = self._connections[revision.key]
            if not (known and known.revision == revision and known.connection is connection):
                known = ManagedModel(revision, connection, lambda name: self._models.get(name))
            models[revision.name] = known
        if list(models.values()) != list(self._models.values()):
            self._models = models
            for model in models.values():
                start_at_zero(model.card)
            tokenizers = {name: model.connection.tokenizer for name, model in models.items()}
            self.service.update(list(models.values()), RemoteTokenizers(tokenizers))
        served = {revision.key for revision in catalog.revisions}
        for key, connection in list(self._connections.items()):
            await connection.set_phase(catalog.phases.get(key), catalog.applications)
            if key not in served:
                connection.stop_gauges()
            if key not in catalog.phases:
                del self._connections[key]
        self._version = catalog.version
