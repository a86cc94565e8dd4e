"""Adding, changing and removing models. A change that fails leaves all as it was."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

from serve_app.config import Config, ModelConfig, parse_entry
from serve_app.errors import SetupError, UnknownModelError, first_line
from serve_app.registry.access import check_allowed
from serve_app.registry.preparing import Site, prepare, settle
from serve_app.registry.revision import Revision
from serve_app.registry.store import Added, is_same, read_added, still_standing, write_added
from serve_app.weights.files import ModelFiles
from serve_app.weights.storage import remove_files
from serve_app.weights.transfers import OnProgress


class Host(Protocol):
    """What gives revisions their replicas, and tells the ingresses of them."""

    def trial(
        self, revision: Revision, predecessor: Revision | None
    ) -> AbstractAsyncContextManager[None]:
        """Entering raises SetupError if it cannot serve. It stays only if it is then published."""
        ...

    async def publish(self, state: "State") -> None:
        """Returns once every ingress serves these models."""
        ...


@dataclass
class State:
    """All by name."""

    configured: dict[str, ModelConfig]
    served: dict[str, Revision]
    added: dict[str, Added] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # why an added model is not served


class Registry:
    """The models of the config, and over them those that were added through the API."""

    def __init__(self, state: State, config: Config, site: Site, path: Path, host: Host) -> None:
        self.state = state
        self._config = config
        self._site = site
        self._path = path
        self._host = host
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._on_trial: dict[str, Revision] = {}  # their names and shares are taken too

    async def restore(self) -> None:
        """Serve what was added before a restart. One that is broken holds up no other."""
        state = self.state
        state.added = still_standing(read_added(self._path), list(state.configured.values()))
        for name, (entry, _) in state.added.items():
            try:
                check_allowed(entry, self._config, state.configured.get(name))
                [settled] = settle([entry], state.served, self._site)
                state.served[name] = await self._prepare(entry, settled, None)
            except Exception as error:  # of any kind, since only a running server can remove it
                state.faults[name] = first_line(error)

    async def put(self, given: Mapping[str, Any], on_progress: OnProgress) -> Revision:
        entry = parse_entry(given)
        async with self._changing(entry.name):
            return await self._put(entry, on_progress)

    async def remove(self, name: str, files: bool) -> None:
        """`name` is that of a model, or of one adapter."""
        state = self.state
        base = next((r.name for r in state.served.values() if name in r.entry.names), name)
        async with self._changing(base):
            before = state.served.get(base)
            if name not in (before.entry.names if before else state.added):
                raise UnknownModelError(f"The model {name[:200]!r} does not exist.", "model")
            if before and name != base:
                kept = {key: value for key, value in before.entry.adapters.items() if key != name}
                await self._put(before.entry.model_copy(update={"adapters": kept}), _unwatched)
            else:
                self._record(name, None)
                state.served.pop(name, None)
                await self._host.publish(state)
            if before and files:
                await self._remove_unused(before.all_files)

    async def reload(self, models: Sequence[ModelConfig]) -> dict[str, Any]:
        """Go to what a restart with these models would serve, and touch no model that stays."""
        state = self.state
        async with self._changing(""):
            standing = still_standing(state.added, models)
            wanted = {model.name: model for model in models}
            wanted |= {
                name: item.entry for name, item in standing.items() if name not in state.faults
            }
            staying = {name: state.served[name] for name in wanted if name in state.served}
            changed = [
                entry
                for name, entry in wanted.items()
                if name not in staying or not is_same(entry, staying[name].entry)
            ]
            settled = settle(changed, staying, self._site)  # a mistake here changes nothing
            removed = [name for name in state.served if name not in wanted]
            outcome: dict[str, Any] = {"added": [], "changed": [], "removed": removed, "failed": {}}
            if standing != state.added:
                write_added(self._path, standing)
            state.added = standing
            state.faults = {name: why for name, why in state.faults.items() if name in standing}
            state.configured = {model.name: model for model in models}
            state.served = dict(staying)
            await self._host.publish(state)  # first, so that the others find room
            for entry, model in zip(changed, settled, strict=True):
                try:
                    async with self._changing(entry.name):
                        await self._switch(await self._prepare(entry, model, _unwatched), None)
                    outcome["changed" if entry.name in staying else "added"].append(entry.name)
                except SetupError as error:
                    outcome["failed"][entry.name] = str(error)
            # The first model is what a request gets that names none.
            state.served = {n: state.served[n] for n in wanted if n in state.served} | state.served
            await self._host.publish(state)
            return outcome

    async def _put(self, entry: ModelConfig, on_progress: OnProgress) -> Revision:
        configured = self.state.configured.get(entry.name)
        check_allowed(entry, self._config, configured)
        [settled] = settle([entry], self._taken(), self._site)
        revision = await self._prepare(entry, settled, on_progress)
        if settle([entry], self._taken(), self._site) != [settled]:  # by a change in the meantime
            return await self._put(entry, on_progress)
        await self._switch(
            revision, None if is_same(entry, configured) else Added(entry, configured)
        )
        return revision

    async def _switch(self, revision: Revision, added: Added | None) -> None:
        self._on_trial[revision.name] = revision
        try:
            async with self._host.trial(revision, self.state.served.get(revision.name)):
                self._record(revision.name, added)
                self.state.served[revision.name] = revision
                await self._host.publish(self.state)
        finally:
            del self._on_trial[revision.name]

    def _record(self, name: str, item: Added | None) -> None:
        """The file comes first: what cannot be kept is not served."""
        added = dict(self.state.added)
        if item:
            added[name] = item
        else:
            added.pop(name, None)
        if added != self.state.added:
            write_added(self._path, added)
        self.state.added = added
        self.state.faults.pop(name, None)

    async def _prepare(
        self, entry: ModelConfig, settled: ModelConfig, on_progress: OnProgress | None
    ) -> Revision:
        config, site = self._config, self._site
        return await asyncio.to_thread(prepare, entry, settled, config, site, on_progress)

    async def _remove_unused(self, files: Sequence[ModelFiles]) -> None:
        revisions = [*self.state.served.values(), *self._on_trial.values()]
        in_use = {used.source for revision in revisions for used in revision.all_files}
        for unused in {one for one in files if one.source not in in_use}:
            await asyncio.to_thread(remove_files, unused)

    def _taken(self) -> dict[str, Revision]:
        return self.state.served | self._on_trial

    @asynccontextmanager
    async def _changing(self, name: str) -> AsyncIterator[None]:
        """One change of a model at a time. A slow one holds up no other model's."""
        async with self._locks.setdefault(name, asyncio.Lock()):
            yield


def _unwatched(done: int, total: int) -> None:
    pass
