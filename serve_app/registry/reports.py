"""What the ingresses and the manager tell each other."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

SYNC_PERIOD_S = 3.0  # an ingress reports at least this often
_GONE_S = 4 * SYNC_PERIOD_S


class Use(NamedTuple):
    """One ingress's use of one revision. Times are ages, since nodes share no clock."""

    jobs: int = 0  # that it has sent, and that have not ended
    waited_s: float | None = None  # of the oldest job that waits for it to open
    idle_s: float = math.inf


class Report(NamedTuple):
    ingress: str
    number: int  # of this report: one may overtake another
    version: int  # of the last catalog that it has applied
    uses: Mapping[str, Use]  # by key


class Reports:
    """The latest report of each ingress that is alive."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._started_at = clock()
        self._latest: dict[str, tuple[float, Report]] = {}  # each with the time of its arrival

    def record(self, report: Report) -> None:
        self._latest = {known.ingress: (at, known) for at, known in self._alive()}
        if (
            report.ingress in self._latest
            and self._latest[report.ingress][1].number > report.number
        ):
            return
        self._latest[report.ingress] = (self._clock(), report)

    def have_seen(self, version: int) -> bool:
        """Whether all have. After a restart, some may not have found this manager yet."""
        return self._clock() > self._started_at + SYNC_PERIOD_S and self.agree_on(version)

    def agree_on(self, version: int) -> bool:
        return all(report.version >= version for _, report in self._alive())

    def has_jobs(self, key: str) -> bool:
        return any(use.jobs for _, use in self._uses(key))

    def waited_s(self, key: str) -> float | None:
        now = self._clock()
        waits = [now - at + use.waited_s for at, use in self._uses(key) if use.waited_s is not None]
        return max(waits, default=None)

    def last_used_at(self, key: str) -> float:
        return max((at - use.idle_s for at, use in self._uses(key)), default=-math.inf)

    def _uses(self, key: str) -> list[tuple[float, Use]]:
        return [(at, report.uses[key]) for at, report in self._alive() if key in report.uses]

    def _alive(self) -> list[tuple[float, Report]]:
        return [
            (at, report) for at, report in self._latest.values() if at > self._clock() - _GONE_S
        ]
