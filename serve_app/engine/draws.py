"""The numbers that decide a draw. It depends only on (seed, position), on any replica."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.types import SamplingParams

# The columns of a row of draws. A temperature of 0 is greedy, and a top_k of 0 is off.
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM, REPETITION, FREQUENCY, PRESENCE = range(8)
COLUMNS = 8

_RECORD = struct.Struct("4dQ3d")  # as such a row, but with the seed in the random number's place
_MAX_TOP_K = 2**24  # beyond any vocabulary, and exact in float32
_INCREMENT = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1


def draw_record(params: SamplingParams) -> bytes:
    """All of a sequence's draws that stays the same. Joining these is the quickest way to rows."""
    greedy = params.temperature < 1e-5 or params.top_p < 1e-8
    return _RECORD.pack(
        0 if greedy else params.temperature,
        min(max(0, params.top_k), _MAX_TOP_K),
        params.top_p,
        params.min_p,
        _first_state(params.seed or 0),
        params.repetition_penalty,
        params.frequency_penalty,
        params.presence_penalty,
    )


def draws_at(records: Sequence[bytes], positions: Sequence[int]) -> NDArray[np.float64]:
    """[rows, COLUMNS], for the token at each position."""
    draws = np.frombuffer(bytearray().join(records)).reshape(-1, COLUMNS)
    states = draws.view(np.uint64)[:, UNIFORM] + np.array(positions, np.uint64) * _INCREMENT
    draws[:, UNIFORM] = (_mix(states) >> 11) / 2**53
    return draws


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1): the SplitMix64 generator, started from the mixed seed, at `position`."""
    return int(_mix(_first_state(seed) + position * _INCREMENT & _MASK) >> 11) / 2**53


def _first_state(seed: int) -> int:
    return int(_mix(seed & _MASK)) + _INCREMENT & _MASK


def _mix(state: Any) -> Any:
    """Of an integer, or of an array of uint64."""
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31
