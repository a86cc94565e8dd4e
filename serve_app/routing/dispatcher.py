"""One model's queue at one ingress: whose turn it is, and which replica gets the job."""

import asyncio
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field

from serve_app.errors import OverloadedError
from serve_app.routing.affinity import Prefixes, prefix_marks
from serve_app.types import Job

_LOAD_PER_BLOCK = 2  # a cached block is worth running beside this many more jobs


@dataclass(eq=False)
class Ticket:
    job: Job
    again: bool = False  # it has had its turn before, so it goes first and is never refused
    replica: str | None = None  # where it has a place
    answer: list[int] = field(default_factory=list)


@dataclass(eq=False)
class _Replica:
    own: int = 0  # jobs from this ingress
    others: int = 0  # from other ingresses, when it last said
    paused: bool = False
    prefixes: Prefixes = field(default_factory=Prefixes)

    @property
    def load(self) -> int:
        return self.own + self.others


class Dispatcher:
    """For one event loop. A replica has `max_batch` places, and `max_queue` more jobs may wait."""

    def __init__(self, model: str, max_batch: int, max_queue: int) -> None:
        self._model, self._max_batch, self._max_queue = model, max_batch, max_queue
        self.replicas: dict[str, _Replica] = {}
        self.turns: dict[Ticket, asyncio.Future[str]] = {}  # of all that wait
        self._lines: dict[str | None, deque[Ticket]] = {}  # by tenant; None is the line for `again`
        self._running: Counter[str] = Counter()  # by tenant

    async def place(self, ticket: Ticket) -> str:
        """Wait for a place on a replica. However this ends, `release` the ticket afterwards."""
        turn = self.turns[ticket] = asyncio.Future[str]()
        self._lines.setdefault(_line(ticket), deque()).append(ticket)
        self._dispatch()
        if not ticket.again:
            self._shed()
        return await turn

    def release(self, ticket: Ticket) -> None:
        if ticket in self.turns:
            self._leave_line(ticket).cancel()
        if ticket.replica is None:
            return
        if replica := self.replicas.get(ticket.replica):
            replica.own -= 1
            if ticket.answer:  # the next turn of a chat repeats it
                replica.prefixes.add(prefix_marks(ticket.job, ticket.answer))
        self._running -= Counter([ticket.job.tenant])
        ticket.replica = None
        self._dispatch()

    def set_replicas(self, names: Collection[str]) -> None:
        self.replicas = {name: self.replicas.get(name) or _Replica() for name in names}
        self._dispatch()

    def note_load(self, name: str, load: int) -> None:
        if replica := self.replicas.get(name):
            replica.others = max(0, load - replica.own)

    def pause(self, name: str, seconds: float) -> None:
        """Send nothing there for a while: it has turned a job away, or cannot be reached."""

        def resume(replica: _Replica) -> None:
            replica.paused = False
            self._dispatch()

        if (replica := self.replicas.get(name)) and not replica.paused:
            replica.paused = True
            asyncio.get_running_loop().call_later(seconds, resume, replica)

    def _dispatch(self) -> None:
        while self._lines and (with_room := self._with_room()):
            # The tenant with the fewest running jobs is next, and equals take turns.
            line = min(self._lines, key=lambda t: -1 if t is None else self._running[t])
            self._lines[line] = self._lines.pop(line)
            ticket = self._lines[line][0]
            turn = self._leave_line(ticket)
            if not turn.done():
                ticket.replica = name = self._choose(ticket.job, with_room)
                self.replicas[name].own += 1
                self._running[ticket.job.tenant] += 1
                turn.set_result(name)

    def _with_room(self) -> dict[str, _Replica]:
        # `others` may be stale, and only an offer finds out. So it bars no replica.
        return {
            name: replica
            for name, replica in self.replicas.items()
            if replica.own < self._max_batch and not replica.paused
        }

    def _choose(self, job: Job, replicas: dict[str, _Replica]) -> str:
        """The one that has the job's prefix, unless it is much busier than another."""
        marks = prefix_marks(job)
        held = {name: replica.prefixes.blocks_held(marks) for name, replica in replicas.items()}
        common = min(held.values())

        def cost(name: str) -> tuple[float, int]:
            advantage = min(_LOAD_PER_BLOCK * (held[name] - common), self._max_batch / 2)
            return replicas[name].load - advantage, -held[name]

        chosen = min(replicas, key=cost)
        replicas[chosen].prefixes.add(marks)
        return chosen

    def _shed(self) -> None:
        """Above the limit, refuse the newest job of the longest line: one key cannot fill it."""
        free = [max(0, self._max_batch - replica.load) for replica in self.replicas.values()]
        room = sum(free) if self.replicas else self._max_batch  # a first replica is on its way
        lines = [line for tenant, line in self._lines.items() if tenant is not None]
        if lines and len(self.turns) > self._max_queue + room:
            newest = next(reversed(self.turns))
            longest = max(lines, key=lambda line: (len(line), line[-1] is newest))
            turn = self._leave_line(longest[-1])
            if not turn.done():
                problem = f"The queue of {self._model!r} is full; try again shortly."
                turn.set_exception(OverloadedError(problem))

    def _leave_line(self, ticket: Ticket) -> asyncio.Future[str]:
        line = self._lines[_line(ticket)]
        line.remove(ticket)
        if not line:
            del self._lines[_line(ticket)]
        return self.turns.pop(ticket)


def _line(ticket: Ticket) -> str | None:
    return None if ticket.again else ticket.job.tenant
