"""Which revisions have replicas, and the steps by which one gets them and gives them up.

An ingress sends jobs only to a revision that is open. To evict one, the manager closes it, waits
until every ingress has seen that and has no job left there, and only then stops its replicas.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from serve_app.planning.eviction import Claim, Resources, plan_turns, shortages, uses
from serve_app.registry.reports import Reports
from serve_app.registry.revision import Revision

Phase = Literal["asleep", "open", "closed", "stopping"]

_LINGER_S = 2.0  # a request that began before a change may not have sent its job yet
_UNPLACED_S = 20.0


class Replicas(NamedTuple):
    """What Ray says of a revision that is deployed."""

    wanted: int = 1  # how many it is to have
    has_failed: bool = False
    is_unplaced: bool = False  # none of them has a process yet


class Actions(NamedTuple):
    """What to ask of Ray."""

    deploy: list[Revision]
    delete: list[str]


@dataclass
class Resident:
    """A revision, and how far it is in its turn."""

    revision: Revision
    phase: Phase = "asleep"
    changed_at: float = 0  # when it was last deployed
    closed_in: int = 0  # the version that told the ingresses
    wanted_since: float | None = None  # by the manager, and not by a job
    unplaced_since: float | None = None
    retired_at: float | None = None
    is_dismissed: bool = False  # it is to leave now, unless it turns out to be busy
    is_displaced: bool = False  # its successor needs its room
    trials: int = 0  # changes that wait to see it load
    replicas: Replicas = field(default_factory=Replicas)

    @property
    def may_leave(self) -> bool:
        return not self.revision.min_replicas or self.is_displaced or self.retired_at is not None


class Residency:
    """The one place that sees every model's share. It decides, and its owner calls Ray."""

    def __init__(self, room: Resources, clock: Callable[[], float] = time.monotonic) -> None:
        self.residents: dict[str, Resident] = {}
        self.version = time.time_ns()  # above any that an earlier manager has sent
        self.reports = Reports(clock)
        self._room = room
        self._clock = clock

    @property
    def phases(self) -> dict[str, Phase]:
        return {key: resident.phase for key, resident in self.residents.items()}

    @property
    def is_settled(self) -> bool:
        """Whether nothing waits for the next step."""
        return not any(
            resident.phase in ("closed", "stopping")
            or resident.is_dismissed
            or resident.retired_at is not None
            or (resident.phase == "asleep" and self._waited_s(resident) is not None)
            for resident in self.residents.values()
        )

    def add(self, revision: Revision) -> Resident:
        resident = self.residents.setdefault(revision.key, Resident(revision))
        resident.retired_at = None
        if revision.starts_awake:
            self.want(resident)
        return resident

    def want(self, resident: Resident) -> None:
        """Have it start, though no job waits for it."""
        if resident.phase == "asleep" and resident.wanted_since is None:
            resident.wanted_since = self._clock()

    def serve(self, revisions: Sequence[Revision]) -> None:
        """These are what new requests get. Any other leaves once its jobs have ended."""
        for revision in revisions:
            resident = self.residents.get(revision.key)
            if resident is None or resident.retired_at is not None:
                resident = self.add(revision)
            resident.revision = revision
        served = {revision.key for revision in revisions}
        for key, resident in self.residents.items():
            if key not in served and not resident.trials and resident.retired_at is None:
                resident.retired_at = self._clock()
        self.version += 1

    def needs_room_of(self, successor: Resident, predecessor: Resident) -> bool:
        """Whether the two cannot run side by side, even with every sleeping model gone."""
        pair = [self._claim(successor), self._claim(predecessor)]
        others = [r for r in self.residents.values() if r is not successor and r is not predecessor]
        permanent = [self._claim(resident) for resident in others if not resident.may_leave]
        return bool(shortages(permanent + pair, self._room) & uses(pair[0]) & uses(pair[1]))

    def step(self, deployed: Mapping[str, Replicas]) -> Actions:
        """`deployed` has each revision that Ray knows. Carry the actions out before the next."""
        phases = self.phases
        for key, resident in list(self.residents.items()):
            self._observe(resident, deployed.get(key))
            if resident.phase == "asleep" and resident.retired_at is not None:
                del self.residents[key]
        claims = [
            self._claim(resident)
            for resident in self.residents.values()
            if resident.phase != "asleep" or self._waited_s(resident) is not None
        ]
        turns = plan_turns(claims, self._room)
        actions = Actions([], [])
        for key, resident in self.residents.items():
            if key in turns.start:
                self._open(resident)
                actions.deploy.append(resident.revision)
            elif self._advance(resident, is_evicted=key in turns.close):
                actions.delete.append(key)
        if self.phases != phases:
            self.version += 1
        return actions

    def _observe(self, resident: Resident, replicas: Replicas | None) -> None:
        if replicas is None:
            if resident.phase == "stopping":  # the room that it leaves may be enough
                for other in self.residents.values():
                    other.unplaced_since = None
            resident.phase = "asleep"
            resident.is_dismissed = False
            resident.replicas = Replicas(max(1, resident.revision.min_replicas))
            if not resident.may_leave:
                self.want(resident)
            return
        resident.replicas = replicas
        if resident.phase == "asleep":  # an earlier manager deployed it
            self._open(resident)
            resident.is_dismissed = replicas.has_failed  # and so it gets another try
        if not replicas.is_unplaced:
            resident.unplaced_since = None
        elif resident.unplaced_since is None:
            resident.unplaced_since = self._clock()

    def _open(self, resident: Resident) -> None:
        resident.phase = "open"
        resident.changed_at = self._clock()
        resident.wanted_since = None

    def _advance(self, resident: Resident, is_evicted: bool) -> bool:
        """Returns whether its replicas are to be stopped now."""
        key = resident.revision.key
        must_leave = resident.is_dismissed or resident.is_displaced or self._has_retired(resident)
        if resident.phase not in ("open", "closed"):
            return False
        if not (is_evicted or must_leave):
            resident.phase = "open"
        elif resident.phase == "open":
            resident.phase = "closed"
            resident.closed_in = self.version + 1
        elif self.reports.have_seen(resident.closed_in):
            has_jobs = self.reports.has_jobs(key) or (resident.trials and not resident.is_dismissed)
            if not has_jobs or self._is_overdue(resident):
                resident.phase = "stopping"
                return True
            resident.is_dismissed = resident.is_dismissed and resident.replicas.has_failed
        return False

    def _has_retired(self, resident: Resident) -> bool:
        if resident.retired_at is None:
            return False
        quiet_s = min(self._clock() - resident.retired_at, self._idle_s(resident) or 0)
        return quiet_s >= _LINGER_S or self._is_overdue(resident)

    def _is_overdue(self, resident: Resident) -> bool:
        drain_s = resident.revision.spec.limits.drain_s
        return resident.retired_at is not None and self._clock() > resident.retired_at + drain_s

    def _claim(self, resident: Resident) -> Claim:
        now = self._clock()
        claim = Claim(
            resident.revision.key,
            Resources() if resident.replicas.has_failed else resident.revision.need,
            replicas=max(1, resident.replicas.wanted, resident.revision.min_replicas),
            may_leave=resident.may_leave,
        )
        if resident.phase == "asleep":
            return replace(claim, waited_s=self._waited_s(resident))
        return replace(
            claim,
            held_s=now - resident.changed_at,
            idle_s=self._idle_s(resident),
            is_leaving=resident.phase != "open" or resident.retired_at is not None,
            is_unplaced=now - (resident.unplaced_since or now) >= _UNPLACED_S,
        )

    def _waited_s(self, resident: Resident) -> float | None:
        if resident.is_displaced:
            return None
        if resident.wanted_since is not None:
            return self._clock() - resident.wanted_since
        return self.reports.waited_s(resident.revision.key)

    def _idle_s(self, resident: Resident) -> float | None:
        key = resident.revision.key
        has_jobs_on_their_way = resident.phase == "open" and self.reports.waited_s(key) is not None
        if resident.trials or self.reports.has_jobs(key) or has_jobs_on_their_way:
            return None
        return self._clock() - max(resident.changed_at, self.reports.last_used_at(key))
