"""A mixture of experts: choosing each row's experts, and grouping the rows by them.

A choice is one row's use of one expert. Choices are sorted by expert, and each then has a row of
scratch, so that an expert's weights are read once for all the rows that chose it.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.jit import routine

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

EXPERT, FIRST, END = range(3)  # the columns of `Routing.groups`


class Routing(NamedTuple):
    """The choices of one layer in one step."""

    # By row, and then by rank:
    experts: Ints  # [choices]
    shares: Floats  # [choices]: the weight of that expert's result
    places: Ints  # [choices]: where sorting has put it
    # Sorted:
    sources: Ints  # [choices]: an index into the three above
    groups: NDArray[np.int64]  # [experts, 3]: first those that were chosen, with their places
    counts: Ints  # scratch [experts]


def empty_routing(choices: int, experts: int) -> Routing:
    return Routing(
        experts=np.zeros(choices, np.int32),
        shares=np.zeros(choices, np.float32),
        places=np.zeros(choices, np.int32),
        sources=np.zeros(choices, np.int32),
        groups=np.zeros((experts, 3), np.int64),
        counts=np.zeros(experts, np.int32),
    )


@routine
def choose(scores: Floats, normalized: bool, scales: Floats, experts: Ints, shares: Floats) -> None:
    """One row's best experts, and their softmax: among themselves if `normalized`, else among all.

    Each share is then multiplied by its expert's scale.
    `scores` is overwritten. Even if it has NaN, the experts are valid indices.
    """
    for rank in range(len(experts)):
        best = 0
        for expert in range(len(scores)):
            if scores[expert] > scores[best]:
                best = expert
        experts[rank] = best
        shares[rank] = scores[best]
        scores[best] = -np.inf
    top = shares[0]
    total = 0.0
    for rank in range(len(shares)):
        shares[rank] = math.exp(shares[rank] - top)
        total += shares[rank]
    if not normalized:
        for expert in range(len(scores)):
            total += math.exp(scores[expert] - top)
    for rank in range(len(shares)):
        shares[rank] *= scales[experts[rank]] / total


@routine
def sort(routing: Routing, choices: int) -> None:
    """A counting sort."""
    counts = routing.counts
    groups = routing.groups
    for expert in range(len(counts)):
        counts[expert] = 0
        groups[expert, END] = groups[expert, FIRST]
    for choice in range(choices):
        counts[routing.experts[choice]] += 1
    group = 0
    first = 0
    for expert in range(len(counts)):
        end = first + counts[expert]
        counts[expert] = first  # from here on, its next free place
        if end > first:
            groups[group, EXPERT] = expert
            groups[group, FIRST] = first
            groups[group, END] = end
            group += 1
        first = end
    for choice in range(choices):
        expert = routing.experts[choice]
        routing.places[choice] = counts[expert]
        routing.sources[counts[expert]] = choice
        counts[expert] += 1


@routine
def combine(
    values: Floats, column: int, places: Ints, shares: Floats, size: int, out: Floats
) -> None:
    """One row's weighted sum. It goes by rank, and so does not depend on the other rows."""
    for i in range(0, size, LANES):
        total = v.splat(0)
        for rank in range(len(places)):
            total = v.fma(v.load(values[places[rank]], column + i), v.splat(shares[rank]), total)
        v.store(out, i, total)
