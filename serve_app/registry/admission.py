"""An ingress's side of a revision's turns: jobs wait here while it is not open."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from serve_app.errors import OverloadedError, UnavailableError
from serve_app.registry.reports import Use
from serve_app.registry.residency import Phase

_RETRY_AFTER_S = 10


class RetiredError(UnavailableError):
    """The revision has been replaced or removed, and has no replicas any more."""


class Admission:
    """Counts one revision's jobs at one ingress. `on_wait` tells the manager that one waits."""

    def __init__(
        self, model: str, capacity: int, limit_s: float, on_wait: Callable[[], None]
    ) -> None:
        self.phase: Phase | None = "asleep"  # None once the manager has forgotten it
        self.arrivals: list[float] = []  # of the jobs that wait
        self._model = model
        self._capacity = capacity
        self._limit_s = limit_s
        self._on_wait = on_wait
        self._jobs = 0
        self._used_at = -math.inf
        self._changed = asyncio.Event()

    @property
    def use(self) -> Use:
        now = time.monotonic()
        waited_s = now - self.arrivals[0] if self.arrivals else None
        return Use(self._jobs, waited_s, idle_s=0 if self._jobs else now - self._used_at)

    def set_phase(self, phase: Phase | None) -> None:
        self.phase = phase
        self._changed.set()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def admitted(self, requeued: bool) -> AsyncIterator[None]:
        """Inside, the revision is not evicted. An answer that has begun passes a closed one."""
        if not (self.phase == "open" or (self.phase == "closed" and requeued)):
            await self._wait(requeued)
        self._jobs += 1
        try:
            yield
        finally:
            self._jobs -= 1
            self._used_at = time.monotonic()

    async def _wait(self, requeued: bool) -> None:
        if len(self.arrivals) >= self._capacity and not requeued:
            raise OverloadedError(f"The queue of {self._model!r} is full; try again shortly.")
        arrival = time.monotonic()
        self.arrivals.append(arrival)
        if len(self.arrivals) == 1:
            self._on_wait()
        try:
            async with asyncio.timeout(self._limit_s):
                while self.phase not in ("open", None):
                    await self._changed.wait()
        except TimeoutError:
            reason = f"after {self._limit_s:g} s, other models still have its room"
            error = UnavailableError(f"No replica of {self._model!r} could answer: {reason}")
            error.retry_after_s = _RETRY_AFTER_S
            raise error from None
        finally:
            self.arrivals.remove(arrival)
        if self.phase is None:
            raise RetiredError(f"The model {self._model!r} has just been changed or removed.")
