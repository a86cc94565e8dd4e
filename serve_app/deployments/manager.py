"""The manager deployment: the one replica that decides which models there are, and which run.

It also keeps the ledger of what the keys have used.
"""

import asyncio
import logging
import pickle
from collections.abc import AsyncGenerator, Coroutine, Mapping
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ray.serve.config import HTTPOptions
from ray.serve.handle import DeploymentHandle

from serve_app.accounts.ledger import Ledger, Reply, Statement
from serve_app.accounts.usage import UsageStore
from serve_app.config import Config
from serve_app.deployments import ray_internals
from serve_app.deployments.hosting import Catalog, RayHost
from serve_app.deployments.tokenizer import TokenizerHandles
from serve_app.errors import RequestError, SetupError
from serve_app.registry.config_file import needing_a_restart, reread
from serve_app.registry.listing import list_models
from serve_app.registry.models import Registry, State
from serve_app.registry.preparing import Site
from serve_app.registry.reports import Report
from serve_app.registry.revision import Revision
from serve_app.registry.store import default_path

Result = TypeVar("Result")

_PROGRESS_PERIOD_S = 0.2
_log = logging.getLogger("ray.serve")


class Build(NamedTuple):
    """What one deployment of a config has worked out."""

    id: str
    config: Config
    site: Site
    revisions: list[Revision]


class Progress(NamedTuple):
    """Of a download, in bytes."""

    done: int
    total: int


class Manager:
    """No request passes through it. While it restarts, only changes and sleeping models wait.

    A refusal is returned: Ray would log a raised one as a failure, with a traceback.
    """

    async def __init__(self, build: Build, *tokenizers: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        self._build = build
        self._host = RayHost(build.site.room, TokenizerHandles(*tokenizers), self._save)
        self._front = self._host.applications.front
        self._changes: set[asyncio.Task[Any]] = set()
        saved = self._saved()
        state = saved or State(
            configured={revision.name: revision.entry for revision in build.revisions},
            served={revision.name: revision for revision in build.revisions},
        )
        state_file = self._state_file()
        self._registry = Registry(state, build.config, build.site, state_file, self._host)
        self._ledger = Ledger(UsageStore(f"{state_file}.usage"))
        if not saved:
            await self._registry.restore()
        for name, fault in state.faults.items():
            _log.error("tokenray: the added model %r is not served: %s", name, fault)
        await self._host.publish(state)
        self._running = asyncio.create_task(self._host.run())

    async def __del__(self) -> None:
        self._running.cancel()
        await asyncio.to_thread(self._host.applications.follow_a_deleted_front)

    async def report(self, report: Report) -> None:
        self._host.record(report)

    async def sync(self, report: Report) -> Catalog | None:
        self._host.record(report)
        return await self._host.catalog_after(report.version)

    async def exchange(self, statement: Statement) -> Reply:
        return await self._ledger.exchange(statement)

    async def usage(self, since: date, until: date) -> list[dict[str, Any]] | RequestError:
        try:
            return await self._ledger.usage(since, until)
        except RequestError as error:
            return error

    async def describe(self) -> list[dict[str, Any]]:
        return await list_models(self._registry.state)

    async def put(self, entry: Mapping[str, Any]) -> AsyncGenerator[Progress | str | RequestError]:
        """The download's progress, and then the model's name."""
        latest: list[Progress] = []
        change = self._start(self._registry.put(entry, lambda *at: latest.append(Progress(*at))))
        while not change.done():
            await asyncio.wait([change], timeout=_PROGRESS_PERIOD_S)
            if latest:
                progress = latest[-1]
                del latest[: latest.index(progress) + 1]  # another thread may have added more
                yield progress
        result = change.result()
        yield result.name if isinstance(result, Revision) else result

    async def remove(self, name: str, files: bool) -> RequestError | None:
        return await asyncio.shield(self._start(self._registry.remove(name, files)))

    async def reload(self) -> dict[str, Any] | RequestError:
        return await asyncio.shield(self._start(self._reload()))

    async def sleep(self, name: str) -> None:
        if revision := self._registry.state.served.get(name):
            self._host.dismiss(revision)

    async def wait_until_loaded(self) -> tuple[str | None, list[str]]:
        """For the launcher: why a model of the config has failed, and why added ones have."""
        state = self._registry.state
        warnings = list(state.faults.values())
        for revision in list(state.served.values()):
            if error := await self._host.failure_at_start(revision):
                if revision.name not in state.added:
                    return error, warnings
                warnings.append(error)
        return None, warnings

    async def without_chat_template(self) -> list[str]:
        return await self._host.without_chat_template()

    async def _reload(self) -> dict[str, Any]:
        running = self._build.config
        config = await asyncio.to_thread(reread, running, self._front)
        await self._host.retry_failed()
        outcome = await self._registry.reload(config.models)
        return outcome | {"needs_restart": needing_a_restart(running, config)}

    def _start(self, change: Coroutine[Any, Any, Result]) -> asyncio.Task[Result | RequestError]:
        """A change goes on if its caller leaves."""

        async def run() -> Result | RequestError:
            try:
                return await change
            except SetupError as error:
                return RequestError(str(error))
            except RequestError as error:
                return error

        task = asyncio.create_task(run())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return task

    def _state_file(self) -> Path:
        if stated := self._build.config.state_file:
            return Path(stated).expanduser()
        http = ray_internals.serve_details().get("http_options") or {}
        return default_path(self._front, http.get("port") or HTTPOptions().port)

    def _save(self, state: State) -> None:
        """In Ray, for a successor of this replica: the config may have been reloaded since."""
        ray_internals.store(
            f"tokenray:{self._front}", self._build.id.encode() + pickle.dumps(state)
        )

    def _saved(self) -> State | None:
        saved = ray_internals.stored(f"tokenray:{self._front}") or b""
        build_id = self._build.id.encode()
        return pickle.loads(saved.removeprefix(build_id)) if saved.startswith(build_id) else None
