"""The rule by which tenants share a replica's slots."""

from collections import Counter


def has_room(jobs: Counter[str], tenant: str, slots: int) -> bool:
    """Whether one more job of `tenant` may start, among a replica's `jobs` by tenant.

    It may if all would fit once no tenant has more than this one. On a full replica, the engine
    then preempts a job of the tenant that has the most.
    """
    wanted = jobs[tenant] + 1
    others = sum(min(count, wanted) for other, count in jobs.items() if other != tenant)
    return wanted + others <= slots
