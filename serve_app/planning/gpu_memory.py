"""Dividing GPU memory, as pure functions. Sizes are in bytes.

Nothing here asks how much memory is free, so a replica gets the same whatever its neighbours hold.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from serve_app.errors import SetupError

GIB = 1 << 30
_OUTSIDE_ALLOCATOR = 3 * GIB // 4  # a process's CUDA context, kernels and graphs
_COLLECTIVES = GIB // 2  # NCCL's buffers, which are outside it too
_LEAST_WORKSPACE = GIB // 2  # beside the weights, for a step and some cache
_USABLE = 0.97  # of the allocator's limit; the rest is lost between its segments


class MemoryUse(NamedTuple):
    """What one device may hold, and what needs room on it."""

    limit: int
    weights: int
    activations: int  # the peak of the largest step
    block: int  # one KV block, over the layers that are on this device


def allocator_limit(total: int, share: float, ranks: int = 1) -> int:
    """What torch may take of a device, so that the whole process stays within its share."""
    outside = _OUTSIDE_ALLOCATOR + (_COLLECTIVES if ranks > 1 else 0)
    return max(0, int(total * min(1, share)) - outside)


def check_shard_fits(weights: int, totals: Sequence[int]) -> None:
    """With tensor parallelism, each GPU holds about as many `weights` as any other."""
    ranks = len(totals)
    room = max(0, allocator_limit(min(totals), 1, ranks) - _LEAST_WORKSPACE)
    if weights > room:
        raise SetupError(
            f"each of its {ranks} ranks has {weights / GIB:.1f} GiB of weights, but a GPU has room "
            f"for {room / GIB:.1f}; it takes a larger 'gpu', or fewer bits with 'quantize'"
        )


def place_layers(
    layers: Sequence[int],
    rest: int,
    totals: Sequence[int],
    share: float,
    split_gib: Sequence[float] | None = None,
) -> list[int]:
    """Each layer's device. The `rest` of the weights, such as the head, go on the first.

    Layers stay in order, and the fullest device uses as little of its budget as it can.
    """
    budgets = [max(1, allocator_limit(total, share) - _LEAST_WORKSPACE) for total in totals]
    weights = rest + sum(layers)
    if _fill(layers, rest, budgets) is None:
        raise SetupError(_too_large(weights, sum(budgets), totals, share))
    if split_gib:
        for asked, budget in zip(split_gib, budgets, strict=True):
            if asked * GIB > budget:
                raise SetupError(
                    f"gpu_split gives a GPU {asked:g} GiB of weights, "
                    f"but it has room for {budget / GIB:.1f}"
                )
        budgets = [int(asked * GIB) for asked in split_gib]
    best = _fill(layers, rest, budgets)
    if best is None:
        raise SetupError(
            f"its weights need {weights / GIB:.1f} GiB, in layers of {max(layers) / GIB:.2f}, "
            f"which do not fit in gpu_split {list(split_gib or ())}"
        )
    low, high = 0.0, 1.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        if (placed := _fill(layers, rest, [middle * budget for budget in budgets])) is None:
            low = middle
        else:
            best = placed
            high = middle
    return best


def count_blocks(devices: Sequence[MemoryUse], kv_cache_gb: float | None, least: int) -> int:
    """How many KV blocks fit. A block spans all layers, so the tightest device decides."""
    holders = [use for use in devices if use.block]
    # Twice the activations, since CUDA graphs keep a pool of their own beside the eager steps'.
    fitting = min(
        (int(use.limit * _USABLE) - use.weights - 2 * use.activations) // use.block
        for use in holders
    )
    if fitting < least:
        raise SetupError(
            "its weights and activations leave no room for a KV cache; "
            "raise 'gpu' or lower 'max_batch'"
        )
    if not kv_cache_gb:
        return fitting
    block = sum(use.block for use in holders)
    asked = int(kv_cache_gb * GIB) // block
    if not least <= asked <= fitting:
        raise SetupError(
            f"kv_cache_gb is {kv_cache_gb:g}, but in its share of the GPU it must be "
            f"from {least * block / GIB:.2g} to {fitting * block / GIB:.3g}"
        )
    return asked


def _fill(layers: Sequence[int], rest: int, budgets: Sequence[float]) -> list[int] | None:
    if rest > budgets[0]:
        return None
    placed = []
    device = 0
    used = rest
    for size in layers:
        while used + size > budgets[device]:
            device += 1
            used = 0
            if device == len(budgets):
                return None
        used += size
        placed.append(device)
    return placed


def _too_large(weights: int, room: int, totals: Sequence[int], share: float) -> str:
    total = min(totals)
    beside = _OUTSIDE_ALLOCATOR + _LEAST_WORKSPACE
    enough = math.ceil(100 * (weights + beside) / total) / 100
    if enough > 1:
        enough = max(len(totals) + 1, math.ceil(weights / (total - beside)))
    return (
        f"its weights need {weights / GIB:.1f} GiB, but 'gpu: {share:g}' has room for "
        f"{room / GIB:.1f}; it takes at least 'gpu: {enough:g}', or fewer bits with 'quantize'"
    )
