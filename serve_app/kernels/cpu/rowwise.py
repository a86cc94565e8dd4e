"""Operations on one token's activations."""

import math

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.jit import routine

Row = NDArray[np.float32]

_QUICK_GELU_SLOPE = 1.702
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
# Abramowitz and Stegun's formula 7.1.26 gives erfc to within 1.5e-7. The highest power comes first.
_ERFC_P = 0.3275911
_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@routine
def copy(x: Row, size: int, out: Row) -> None:
    for i in range(0, size, LANES):
        v.store(out, i, v.load(x, i))


@routine
def add(residual: Row, x: Row, scale: float, size: int, out: Row) -> None:
    for i in range(0, size, LANES):
        v.store(out, i, v.load(residual, i) + v.load(x, i) * v.splat(scale))


@routine
def product(x: Row, y: Row, scale: float, size: int, out: Row) -> None:
    for i in range(0, size, LANES):
        v.store(out, i, v.load(x, i) * (v.load(y, i) * v.splat(scale)))


@routine
def sigmoid_gate(x: Row, gates: Row, one_gate: bool, size: int, out: Row) -> None:
    for i in range(0, size, LANES):
        gate = v.splat(gates[0]) if one_gate else v.load(gates, i)
        v.store(out, i, v.load(x, i) / (v.splat(1) + v.exp(v.splat(0) - gate)))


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
def layer_norm(x: Row, weight: Row, bias: Row, epsilon: float, out: Row) -> None:
    whole = len(weight) // LANES * LANES
    sums = v.splat(0)
    for i in range(0, whole, LANES):
        sums = sums + v.load(x, i)
    total = v.lane_sum(sums)
    for i in range(whole, len(weight)):
        total += x[i]
    mean = total / np.float32(len(weight))
    for i in range(0, whole, LANES):
        v.store(out, i, v.load(x, i) - v.splat(mean))
    for i in range(whole, len(weight)):
        out[i] = x[i] - mean
    rms_norm(out, weight, epsilon, out)
    for i in range(0, whole, LANES):
        v.store(out, i, v.load(out, i) + v.load(bias, i))
    for i in range(whole, len(weight)):
        out[i] += bias[i]


@routine
def scaled_copy(x: Row, scale: float, size: int, out: Row) -> None:
    """Unlike `copy`, it writes nothing past `size`."""
    whole = size // LANES * LANES
    for i in range(0, whole, LANES):
        v.store(out, i, v.load(x, i) * v.splat(scale))
    for i in range(whole, size):
        out[i] = x[i] * np.float32(scale)


@routine
def rotary_angles(
    position: NDArray[np.int32], axes: Row, frequencies: Row, scale: float, out: Row
) -> None:
    """The cosines, and then the sines. The angle is a float32, as in transformers."""
    half = len(frequencies)
    for i in range(half):
        angle = np.float32(position[int(axes[i])]) * frequencies[i]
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


@routine
def clamped_swiglu(both: Row, size: int, limit: float, out: Row) -> None:
    """gpt-oss's: the gate is at most `limit`, and the other half is within it and then gains 1."""
    for i in range(0, size, LANES):
        gate = v.minimum(v.splat(limit), v.load(both, i))
        up = v.maximum(v.splat(-limit), v.minimum(v.splat(limit), v.load(both, size + i)))
        opened = gate / (v.splat(1) + v.exp(v.splat(-_QUICK_GELU_SLOPE) * gate))
        v.store(out, i, opened * (up + v.splat(1)))


@routine
def geglu(both: Row, size: int, out: Row) -> None:
    """out[:size] = gelu_tanh(both[:size]) * both[size:]"""
    gelu_tanh(both, size, out)
    for i in range(0, size, LANES):
        v.store(out, i, v.load(out, i) * v.load(both, size + i))


@routine
def gelu(row: Row, size: int, out: Row) -> None:
    for i in range(0, size, LANES):
        x = v.load(row, i)
        z = v.magnitude(x) * v.splat(math.sqrt(0.5))
        t = v.splat(1) / v.fma(v.splat(_ERFC_P), z, v.splat(1))
        series = v.splat(0)
        for coefficient in _ERFC_SERIES:
            series = v.fma(series, t, v.splat(coefficient / 2))
        tail = series * t * v.exp(v.splat(0) - z * z)  # of a normal distribution
        v.store(out, i, x * v.if_less(x, v.splat(0), tail, v.splat(1) - tail))


@routine
def gelu_tanh(row: Row, size: int, out: Row) -> None:
    """(1 + tanh(y)) / 2 is the logistic function of 2y."""
    for i in range(0, size, LANES):
        x = v.load(row, i)
        minus_2y = v.splat(-_TANH_SLOPE) * (x + v.splat(0.044715) * x * x * x)
        v.store(out, i, x / (v.splat(1) + v.exp(minus_2y)))
