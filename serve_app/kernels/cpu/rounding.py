"""Rounding float weights to codes, with a scale and a zero point for each group of columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.jit import kernel, routine
from serve_app.kernels.cpu.team import START, STOP, THREAD, Worker, claim, start_helpers

_TINY = 2.0**-24  # the smallest float16


@kernel
def round_tiles(
    worker: Worker,
    tiles: NDArray[np.float32],  # [tiles, columns, 16]
    bits: int,
    words: NDArray[np.uint32],  # [tiles, columns * bits / 32, 16], zeroed
    groups: NDArray[np.uint8],  # [tiles, groups, 48]
    work: NDArray[np.float32],  # [threads, group size, 16]
) -> None:
    start_helpers(worker)
    codes = work[worker[THREAD]]
    size = work.shape[1]
    per_word = 32 // bits
    top = v.splat(2**bits - 1)
    while claim(worker, len(tiles)):
        for tile in range(worker[START], worker[STOP]):
            for group in range(groups.shape[1]):
                values = tiles[tile, group * size : (group + 1) * size]
                stored = groups[tile, group]
                scale, zero = _best_grid(values, top, 12 if bits == 4 else 1)
                v.store_float16(stored, 0, scale)
                v.store_bytes(stored, 2 * LANES, zero, False)
                inverse = v.splat(1) / v.load_float16(stored, 0)
                for k in range(len(values)):
                    v.store(codes[k], 0, _code(v.load(values[k], 0), inverse, zero, top))
                for k in range(len(values)):
                    word = words[tile, (group * size + k) // per_word]
                    shift = k % per_word * bits
                    for lane in range(LANES):
                        word[lane] |= np.uint32(np.int32(codes[k, lane]) << shift)


@routine
def _code(value: Any, inverse_scale: Any, zero: Any, top: Any) -> Any:
    return v.minimum(v.maximum(v.nearest(value * inverse_scale) + zero, v.splat(0)), top)


@routine
def _best_grid(values: NDArray[np.float32], top: Any, tries: int) -> tuple[Any, Any]:
    """Try a few step sizes near the one that spans the values, refitting each by least squares."""
    low = high = v.splat(0)
    for k in range(len(values)):
        low, high = v.minimum(low, v.load(values[k], 0)), v.maximum(high, v.load(values[k], 0))
    floor = (high - low) * v.splat(0.125)
    best_scale = best_zero = v.splat(0)
    best_gain = v.splat(-1)
    for attempt in range(tries):
        steps = top + v.splat(0.2 * (attempt - tries // 2))
        inverse = steps / v.maximum(high - low, v.splat(_TINY))
        centred = (top - (high + low) * inverse) * v.splat(0.5)
        zero = v.minimum(v.maximum(v.nearest(centred), v.splat(0)), top)
        cross = v.splat(0)
        squares = v.splat(1e-30)
        for k in range(len(values)):
            value = v.load(values[k], 0)
            level = _code(value, inverse, zero, top) - zero
            # Large weights matter more to a model's output than their share of the error.
            weighted = level * (v.magnitude(value) + floor)
            cross = cross + weighted * value
            squares = squares + weighted * level
        gain = cross * cross / squares
        best_scale = v.if_less(best_gain, gain, cross / squares, best_scale)
        best_zero = v.if_less(best_gain, gain, zero, best_zero)
        best_gain = v.maximum(best_gain, gain)
    return v.maximum(best_scale, v.splat(_TINY)), best_zero
