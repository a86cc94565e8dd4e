"""Which models must leave so that one which is asked for can start."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serve_app.planning.gpus import gpus_to_pack

# A busy model gives way once it has had this long, and another has waited as long. Without that,
# a model whose requests overlap would never be idle, and would keep the others out for good.
TURN_S = 10.0


class Resources(NamedTuple):
    """What a replica needs, or what there is for all. Memory is main memory, in bytes."""

    gpus: float = 0
    cpus: float = 0
    memory: float = 0


@dataclass(frozen=True)
class Claim:
    """A model that holds resources, or waits for them."""

    key: str
    need: Resources  # of each replica
    replicas: int = 1
    may_leave: bool = True
    waited_s: float | None = None  # None for a model that holds its resources
    held_s: float = 0
    idle_s: float | None = None  # None while it has jobs
    is_leaving: bool = False  # it takes no new jobs already
    is_unplaced: bool = False  # it fits by our sums, but for long no node has had room for it


class Turns(NamedTuple):
    """Whom to start now, and who is to take no new jobs and leave when it has none."""

    start: list[str]
    close: set[str]


def plan_turns(claims: Sequence[Claim], room: Resources) -> Turns:
    """Those that wait go in order of arrival. Ask again whenever something has changed."""
    holders = [claim for claim in claims if claim.waited_s is None]
    waiters = [claim for claim in claims if claim.waited_s is not None]
    turns = Turns([], set(_for_the_unplaced(holders)))
    future = list(holders)  # once the waiters so far have had their way
    for waiter in sorted(waiters, key=lambda claim: -(claim.waited_s or 0)):
        victims = _victims(waiter, future, room)
        if victims is None:
            continue
        turns.close.update(victim.key for victim in victims if _may_close(victim, waiter))
        future = [claim for claim in future if claim not in victims] + [waiter]
        if not victims and not _is_blocked(waiter, holders, room):
            turns.start.append(waiter.key)
            holders.append(waiter)
    return turns


def shortages(claims: Sequence[Claim], room: Resources) -> set[str]:
    """The names of the resources that do not suffice for all of them."""
    needs = [claim.need for claim in claims for _ in range(claim.replicas)]
    total = Resources(
        gpus=gpus_to_pack([need.gpus for need in needs]),
        cpus=round(sum(need.cpus for need in needs), 4),
        memory=sum(need.memory for need in needs),
    )
    return {name for name, amount in total._asdict().items() if amount > getattr(room, name)}


def uses(claim: Claim) -> set[str]:
    """The names of the resources that it needs some of."""
    return {name for name, amount in claim.need._asdict().items() if amount}


def _is_blocked(waiter: Claim, others: Sequence[Claim], room: Resources) -> bool:
    """Whether it lacks what another could give up. If none could, it may as well try."""
    lacking = shortages([*others, waiter], room) & uses(waiter)
    return any(other.may_leave and uses(other) & lacking for other in others)


def _victims(waiter: Claim, others: Sequence[Claim], room: Resources) -> list[Claim] | None:
    """None if those that wait ahead of it will take the room."""

    def suffices(victims: list[Claim]) -> bool:
        return not _is_blocked(waiter, [other for other in others if other not in victims], room)

    victims = _in_order_of_leaving(others)
    if not suffices(victims):
        return None
    for spared in reversed(victims.copy()):
        without = [victim for victim in victims if victim is not spared]
        if suffices(without):
            victims = without
    return victims


def _in_order_of_leaving(claims: Sequence[Claim]) -> list[Claim]:
    """The idle, least recently used first. Then the busy, by how long their turn has been."""

    def order(claim: Claim) -> tuple[bool, bool, float]:
        if claim.idle_s is None:
            return True, not claim.is_leaving, -claim.held_s
        return False, not claim.is_leaving, -claim.idle_s

    return sorted((c for c in claims if c.may_leave and c.waited_s is None), key=order)


def _may_close(victim: Claim, waiter: Claim) -> bool:
    is_turn_over = min(victim.held_s, waiter.waited_s or 0) >= TURN_S
    return victim.idle_s is not None or victim.is_leaving or is_turn_over


def _for_the_unplaced(holders: Sequence[Claim]) -> Iterator[str]:
    """Free shares may lie on different GPUs, and a cluster may have stopped growing."""
    wanted = {name for claim in holders if claim.is_unplaced for name in uses(claim)} - {"memory"}
    for claim in _in_order_of_leaving(holders):
        if claim.idle_s is not None and not claim.is_unplaced and uses(claim) & wanted:
            yield claim.key
            return
