"""Choosing tokens from logits, without sorting the vocabulary."""

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.jit import kernel, routine
from serve_app.kernels.cpu.team import START, STOP, THREAD, Worker, claim, start_helpers

Row = NDArray[np.float32]

# Temperature 0 is greedy, and top_k 0 is off. `uniform` is a random number in [0, 1).
DRAW = np.dtype(
    [(name, np.float64) for name in ("temperature", "top_k", "top_p", "min_p", "uniform")]
)
_BITS_OF_ONE = 0x3F800000
NO_TOKEN = -1  # the logits hold a NaN, or allow nothing


@kernel
def sample(
    worker: Worker,
    logits: NDArray[np.float32],  # [rows, vocabulary]
    draws: NDArray[np.void],  # [rows] of DRAW
    scratch: NDArray[np.float32],  # [threads, 2, vocabulary rounded up to 16, plus 16]
    tokens: NDArray[np.int64],
) -> None:
    start_helpers(worker)
    weights = scratch[worker[THREAD], 0][:-LANES]
    candidates = scratch[worker[THREAD], 1]
    while claim(worker, len(logits)):
        for row in range(worker[START], worker[STOP]):
            draw = draws[row]
            top = _copy_and_top(logits[row], weights)
            if not np.isfinite(top):
                tokens[row] = NO_TOKEN
            elif draw["temperature"] == 0:
                tokens[row] = _first_at(weights, top)
            else:
                total = _exponentiate(weights, top, draw["temperature"])
                floor = _floor(weights, total, draw, candidates)
                tokens[row] = _draw(weights, floor, draw["uniform"])


@routine
def _copy_and_top(logits: Row, weights: Row) -> float:
    for i in range(len(logits)):
        weights[i] = logits[i]
    weights[len(logits) :] = -np.inf
    top = v.splat(-np.inf)
    poison = v.splat(0)
    for i in range(0, len(weights), LANES):
        top = v.maximum(top, v.load(weights, i))
        poison = poison + v.maximum(v.splat(0), v.load(weights, i))  # NaN passes through
    return np.nan if np.isnan(v.lane_sum(poison)) else v.lane_max(top)


@routine
def _first_at(weights: Row, top: float) -> int:
    token = 0
    while v.lane_max(v.load(weights, token)) < top:
        token += LANES
    while weights[token] < top:
        token += 1
    return token


@routine
def _exponentiate(weights: Row, top: float, temperature: float) -> float:
    """Turn logits into weights, the largest of which is 1, and return their sum."""
    shift = v.splat(top)
    scale = v.splat(1 / temperature)
    total = v.splat(0)
    for i in range(0, len(weights), LANES):
        weight = v.exp((v.load(weights, i) - shift) * scale)
        v.store(weights, i, weight)
        total = total + weight
    return float(v.lane_sum(total))


@routine
def _floor(weights: Row, total: float, draw: np.void, candidates: Row) -> float:
    """The least weight that top_k, then top_p, then min_p keep. Equal weights stay together."""
    floor = np.float32(0)
    if draw["top_k"]:
        floor = _highest_floor(weights, draw["top_k"], True, candidates)
        total = _total_from(weights, floor, False)
    if draw["top_p"] < 1:
        floor = max(floor, _highest_floor(weights, draw["top_p"] * total, False, candidates))
    return float(max(floor, np.float32(draw["min_p"])))


@routine
def _total_from(weights: Row, floor: float | np.float32, count: bool) -> float:
    """The sum, or the count, of the weights that reach `floor`."""
    limit = v.splat(floor)
    zero = v.splat(0)
    total = v.splat(0)
    for i in range(0, len(weights), LANES):
        weight = v.load(weights, i)
        total = total + v.if_less(weight, limit, zero, v.splat(1) if count else weight)
    return float(v.lane_sum(total))


@routine
def _highest_floor(weights: Row, needed: float, count: bool, candidates: Row) -> np.float32:
    """Bisect for the highest floor whose `_total_from` is `needed`. Floats order as their bits."""
    low, high = 0, _BITS_OF_ONE + 1
    rounds = 0
    while high - low > 1:
        middle = (low + high) // 2
        if _total_from(weights, np.int32(middle).view(np.float32), count) >= needed:
            low = middle
        else:
            high = middle
        rounds += 1
        if rounds == 7:  # `low` is now within a factor of two, and few weights are above it
            weights = candidates[: _gather(weights, np.int32(low).view(np.float32), candidates)]
    return np.int32(low).view(np.float32)


@routine
def _gather(weights: Row, floor: np.float32, candidates: Row) -> int:
    """Copy out the weights that reach `floor`, and return their count, padded with zeros."""
    kept = 0
    for start in range(0, len(weights), LANES):
        if v.lane_max(v.load(weights, start)) >= floor:
            for weight in weights[start : start + LANES]:
                candidates[kept] = weight
                kept += weight >= floor
    candidates[kept : kept + LANES] = 0
    return (kept + LANES - 1) // LANES * LANES


@routine
def _draw(weights: Row, floor: float, uniform: float) -> int:
    """Walk the kept weights in token order until their sum passes the drawn share."""
    rest = uniform * _total_from(weights, np.float32(floor), False)
    limit = v.splat(floor)
    zero = v.splat(0)
    last = 0
    for start in range(0, len(weights), LANES):
        weight = v.load(weights, start)
        mass = v.lane_sum(v.if_less(weight, limit, zero, weight))
        if mass > 0:
            last = start
            if rest < mass:
                break
            rest -= mass
    chosen = last  # rounding can leave `rest` past the end: then the last kept token is taken
    for token in range(last, last + LANES):
        if weights[token] >= floor and weights[token] > 0:
            chosen = token
            rest -= weights[token]
            if rest < 0:
                break
    return chosen
