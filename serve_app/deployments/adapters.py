"""A replica's adapters, which it loads when a job first names them."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from serve_app.errors import SetupError, UnavailableError, first_line
from serve_app.types import Job
from serve_app.weights.files import ModelFiles
from serve_app.weights.lora import Adapter, read_adapter

if TYPE_CHECKING:
    from serve_app.engine.loop import EngineLoop


class AdapterLoader:
    """A job has the addresses of its model's adapters, so a replica of any age can run it."""

    def __init__(self, loop: "EngineLoop") -> None:
        self._loop = loop
        self._runner: Any = loop.engine.runner  # only a native one is asked for a new adapter
        self._loaded = set(self._runner.adapter_names)
        self._jobs: Counter[str | None] = Counter()  # by adapter
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def loaded(self, job: Job) -> AsyncIterator[None]:
        """Inside, the job's adapter stays. Raises UnavailableError if it cannot be loaded."""
        self._jobs[job.adapter] += 1
        try:
            if job.adapter and job.adapter not in self._loaded:
                # Shielded, or a client that left would leave `_loaded` behind the runner.
                await asyncio.shield(self._load(job.adapter, job.adapters))
            yield
        finally:
            self._jobs -= Counter([job.adapter])

    async def _load(self, name: str, current: Mapping[str, ModelFiles]) -> None:
        async with self._lock:
            if name in self._loaded:
                return
            try:
                adapter = await asyncio.to_thread(_read, current[name])
                self._loaded = {old for old in self._loaded if old in current or self._jobs[old]}
                change = partial(self._runner.change_adapters, set(self._loaded), {name: adapter})
                await self._loop.between_steps(change)
            except (SetupError, MemoryError) as error:
                raise UnavailableError(
                    f"The adapter cannot be loaded: {first_line(error)}"
                ) from None
            self._loaded.add(name)


def _read(files: ModelFiles) -> Adapter:
    return read_adapter(files.weights_folder())
