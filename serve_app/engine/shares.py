"""Fair shares of an engine: which sequences give way to a tenant that has fewer running."""

from collections import Counter
from typing import NamedTuple

from serve_app.arithmetic import ceil_div
from serve_app.engine.sequence import Sequence


class Claim(NamedTuple):
    """A waiting sequence, and the running ones, if any, whose preemption makes room for it."""

    sequence: Sequence
    victims: list[Sequence]


def next_claim(
    waiting: list[Sequence],
    running: list[Sequence],
    free_slots: int,
    free_blocks: int,
    block_size: int,
) -> Claim | None:
    """Of the tenant with the fewest running that can get room. Both lists are oldest first."""
    counts = _by_tenant(running)
    most = max(counts.values(), default=0)
    oldest = {sequence.job.tenant: sequence for sequence in reversed(waiting)}
    for tenant in sorted(oldest, key=lambda tenant: (counts[tenant], oldest[tenant].id)):
        # Its prompts start one at a time, so that the next finds what they share in the cache.
        if counts[tenant] == most or _has_prompt_under_way(tenant, running):
            continue
        sequence = oldest[tenant]
        missing_blocks = ceil_div(len(sequence.tokens), block_size) - free_blocks
        victims = _victims(running, counts[tenant] + 1, free_slots, missing_blocks)
        if victims is not None:
            return Claim(sequence, victims)
    return None


def of_least_served(prompts: list[Sequence], running: list[Sequence]) -> list[Sequence]:
    """Those of the tenants that have the fewest running: their prompts are computed first."""
    counts = _by_tenant(running)
    fewest = min(counts[sequence.job.tenant] for sequence in prompts)
    return [sequence for sequence in prompts if counts[sequence.job.tenant] == fewest]


def _victims(
    running: list[Sequence], kept: int, free_slots: int, blocks: int
) -> list[Sequence] | None:
    """The fewest that leave a slot and free so many blocks; None if that cannot be done."""
    if free_slots and blocks <= 0:
        return []
    candidates = _newest_above(running, kept)
    if not candidates:
        return None
    holders = Counter(block for sequence in running for block in sequence.blocks)
    victims = []
    for victim in candidates:
        victims.append(victim)
        holders.subtract(victim.blocks)
        blocks -= sum(not holders[block] for block in victim.blocks)  # others may share them
        if blocks <= 0:
            return victims
    return None


def _newest_above(running: list[Sequence], kept: int) -> list[Sequence]:
    """Each time the newest of the tenant that has the most, until none has more than `kept`."""
    counts: Counter[str] = Counter()
    ranked = []
    for sequence in running:
        counts[sequence.job.tenant] += 1
        ranked.append((counts[sequence.job.tenant], sequence.id, sequence))
    return [sequence for rank, _, sequence in sorted(ranked, reverse=True) if rank > kept]


def _has_prompt_under_way(tenant: str, running: list[Sequence]) -> bool:
    return any(it.job.tenant == tenant and it.num_pending_tokens > 1 for it in running)


def _by_tenant(sequences: list[Sequence]) -> Counter[str]:
    return Counter(sequence.job.tenant for sequence in sequences)
