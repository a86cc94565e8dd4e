"""Linear attention by the gated delta rule, which keeps a state of fixed size for each sequence.

A step reads one slot of states and writes another. In a slot, a layer has each value head's matrix
as [value_width / 16, width, 16], and then the convolution's last inputs, oldest first.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import rowwise
from serve_app.kernels.cpu import vector as v
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.jit import routine

Floats = NDArray[np.float32]

_EPSILON = 1e-6  # of the queries' and keys' lengths


@routine
def convolve(
    op: Any, weights: Floats, values: Floats, row: int, rows: range, old: Floats, new: Floats
) -> None:
    """One row's queries, keys and values, from its input and those just before it.

    `rows` are its sequence's, and `old` and `new` that sequence's states.
    """
    channels = 2 * op.key_heads * op.width + op.value_heads * op.value_width
    inputs = op.value_heads * op.width * op.value_width  # where they are in a state
    out = values[row][op.output :]
    for i in range(0, channels, LANES):
        v.store(out, i, v.splat(0))
    for tap in range(op.taps):
        source = row - (op.taps - 1 - tap)
        if source >= rows.start:
            x = values[source][op.input :]
        else:
            x = old[inputs + (tap + row - rows.start) * channels :]
        for i in range(0, channels, LANES):
            v.store(
                out, i, v.fma(v.load(x, i), v.load(weights, tap * channels + i), v.load(out, i))
            )
        if tap and row == rows.stop - 1:
            rowwise.copy(x, channels, new[inputs + (tap - 1) * channels :])
    for i in range(0, channels, LANES):
        total = v.load(out, i)
        v.store(out, i, total / (v.splat(1) + v.exp(v.splat(0) - total)))
    for head in range(2 * op.key_heads):
        vector = out[head * op.width :]
        squares = v.splat(0)
        for i in range(0, op.width, LANES):
            squares = v.fma(v.load(vector, i), v.load(vector, i), squares)
        length = math.sqrt(
            (v.lane_sum(squares) + _EPSILON) * (op.width if head < op.key_heads else 1)
        )
        rowwise.scaled_copy(vector, 1 / length, op.width, vector)


@routine
def update(
    op: Any, constants: Floats, values: Floats, head: int, rows: range, old: Floats, new: Floats
) -> None:
    """One value head of one sequence: each row in turn changes its matrix, and reads it."""
    queries = op.input + head // (op.value_heads // op.key_heads) * op.width
    keys = queries + op.key_heads * op.width
    own = head * op.value_width  # its first column among the values, the gates and the results
    first_value = op.input + 2 * op.key_heads * op.width + own
    rate = constants[op.key_weight + head]
    bias = constants[op.value_weight + head]
    for column in range(0, op.value_width, LANES):
        matrix = old[(own + column) * op.width :]
        updated = new[(own + column) * op.width :]
        for row in rows:
            x = values[row]
            step = x[op.steps + head] + bias
            softplus = max(step, 0) + math.log1p(math.exp(-abs(step)))
            decay = v.exp(v.splat(rate * softplus))
            strength = v.splat(1 / (1 + math.exp(-x[op.strengths + head])))
            key = x[keys:][: op.width]
            query = x[queries:][: op.width]
            recalled = v.splat(0)
            for i in range(len(key)):
                recalled = v.fma(v.load(matrix, i * LANES), v.splat(key[i]), recalled)
            delta = (v.load(x, first_value + column) - recalled * decay) * strength
            result = v.splat(0)
            for i in range(len(key)):
                entry = v.fma(v.splat(key[i]), delta, v.load(matrix, i * LANES) * decay)
                v.store(updated, i * LANES, entry)
                result = v.fma(entry, v.splat(query[i]), result)
            v.store(x, op.output + own + column, result)
            matrix = updated
    for row in rows:
        out = values[row][op.output + own :]
        rowwise.rms_norm(out, constants[op.weight :][: op.value_width], op.epsilon, out)
        for i in range(0, op.value_width, LANES):
            gate = v.load(values[row], op.values + own + i)
            v.store(out, i, v.load(out, i) * gate / (v.splat(1) + v.exp(v.splat(0) - gate)))
