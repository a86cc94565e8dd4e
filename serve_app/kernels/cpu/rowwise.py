"""Operations on one token's activations."""

import math

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.jit import routine

Row = NDArray[np.float32]


@routine
def copy(x: Row, size: int, out: Row) -> None:
    for i in range(0, size, LANES):
        v.store(out, i, v.load(x, i))


@routine
def add(residual: Row, x: Row, scale: float, size: int, out: Row) -> None:
    for i in range(0, size, LANES):
        v.store(out, i, v.load(residual, i) + v.load(x, i) * v.splat(scale))


@routine
def rms_norm(x: Row, weight: Row, epsilon: float, out: Row) -> None:
    whole = len(weight) // LANES * LANES
    squares = v.splat(0)
    for i in range(0, whole, LANES):
        squares = squares + v.load(x, i) * v.load(x, i)
    total = v.lane_sum(squares)
    for i in range(whole, len(weight)):
        total += x[i] * x[i]
    scale = np.float32(1 / math.sqrt(total / len(weight) + epsilon))
    for i in range(0, whole, LANES):
        v.store(out, i, v.load(x, i) * v.splat(scale) * v.load(weight, i))
    for i in range(whole, len(weight)):
        out[i] = x[i] * scale * weight[i]


@routine
def rotary_angles(position: int, frequencies: Row, scale: float, out: Row) -> None:
    """The cosines, and then the sines. The angle is a float32, as in transformers."""
    half = len(frequencies)
    for i in range(half):
        angle = np.float32(position) * frequencies[i]
        out[i] = math.cos(angle) * scale
        out[half + i] = math.sin(angle) * scale


@routine
def rotate(head: Row, angles: Row, half: int) -> None:
    whole = half // LANES * LANES
    for i in range(0, whole, LANES):
        a, b = v.load(head, i), v.load(head, half + i)
        cos, sin = v.load(angles, i), v.load(angles, half + i)
        v.store(head, i, a * cos - b * sin)
        v.store(head, half + i, b * cos + a * sin)
    for i in range(whole, half):
        first, second = head[i], head[half + i]
        head[i] = first * angles[i] - second * angles[half + i]
        head[half + i] = second * angles[i] + first * angles[half + i]


@routine
def swiglu(both: Row, size: int, out: Row) -> None:
    """out[:size] = silu(both[:size]) * both[size:]"""
    for i in range(0, size, LANES):
        gate = v.load(both, i)
        v.store(out, i, gate / (v.splat(1) + v.exp(v.splat(0) - gate)) * v.load(both, size + i))
