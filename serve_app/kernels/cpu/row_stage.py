"""The instructions that work on each row alone."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import delta, experts, paged, rowwise
from serve_app.kernels.cpu.instructions import NONE, Opcode, Program, Scratch
from serve_app.kernels.cpu.jit import inlined, routine
from serve_app.kernels.cpu.linear import pack_input
from serve_app.kernels.cpu.paged import Cache, Step
from serve_app.kernels.cpu.team import START, STOP, Worker

Floats = NDArray[np.float32]


@routine
def run_on_rows(
    worker: Worker, op: Any, program: Program, step: Step, scratch: Scratch, cache: Cache
) -> None:
    """One call for all that were claimed: passing these tuples takes longer than a norm does."""
    for row in range(worker[START], worker[STOP]):
        _run_on_row(worker, op, program, step, scratch, cache, row)


@inlined
def _run_on_row(
    worker: Worker, op: Any, program: Program, step: Step, scratch: Scratch, cache: Cache, row: int
) -> None:
    values = scratch.values[row]
    x = values[op.input :]
    out = values[op.output :]
    weight = program.constants[op.weight :][: op.width]
    routing = scratch.routing
    choices = slice(row * op.top_k, (row + 1) * op.top_k)
    if op.residual != NONE:
        rowwise.add(values[op.residual :], x, op.scale, op.width, values[op.total :])
        x = values[op.total :]
    if op.opcode == Opcode.RMS_NORM.value:
        rowwise.rms_norm(x, weight, op.epsilon, out)
    elif op.opcode == Opcode.LAYER_NORM.value:
        rowwise.layer_norm(x, weight, program.constants[op.weight + op.width :], op.epsilon, out)
    elif op.opcode == Opcode.SWIGLU.value:
        rowwise.swiglu(x, op.width, out)
    elif op.opcode == Opcode.CLAMPED_SWIGLU.value:
        rowwise.clamped_swiglu(x, op.width, op.cap, out)
    elif op.opcode == Opcode.GEGLU.value:
        rowwise.geglu(x, op.width, out)
    elif op.opcode == Opcode.GELU.value:
        rowwise.gelu(x, op.width, out)
    elif op.opcode == Opcode.GELU_TANH.value:
        rowwise.gelu_tanh(x, op.width, out)
    elif op.opcode == Opcode.CACHE_KV.value:
        _cache_kv(worker, op, program.constants, step, cache, values, row)
    elif op.opcode == Opcode.ANGLES.value:
        first = op.weight + step.long_ropes[step.sequences[row]] * op.pairs
        frequencies = program.constants[first:][: op.pairs]
        axes = program.constants[op.key_weight :]
        rowwise.rotary_angles(step.rope_positions[row], axes, frequencies, op.scale, out)
    elif op.opcode == Opcode.GATHER.value:
        rowwise.copy(scratch.values[step.logit_rows[row]][op.input :], op.width, out)
    elif op.opcode == Opcode.COPY.value:
        rowwise.scaled_copy(x, op.scale, op.width, out)
    elif op.opcode == Opcode.PRODUCT.value:
        rowwise.product(x, values[op.values :], op.scale, op.width, out)
    elif op.opcode == Opcode.GATE.value or op.opcode == Opcode.GATE_ALL.value:
        one_gate = op.opcode == Opcode.GATE_ALL.value
        rowwise.sigmoid_gate(x, values[op.values :], one_gate, op.width, out)
    elif op.opcode == Opcode.UNZIP.value:
        for at in range(0, cache.layers[op.layer].heads * op.width, op.width):
            rowwise.scaled_copy(x[2 * at :], 1.0, op.width, out[at:])
            rowwise.scaled_copy(x[2 * at + op.width :], 1.0, op.width, values[op.values + at :])
    elif op.opcode == Opcode.CONVOLVE.value:
        rows, old, new = own_states(step, cache.states, op.layer, step.sequences[row])
        delta.convolve(op, program.constants[op.weight :], scratch.values, row, rows, old, new)
    elif op.opcode == Opcode.CHOOSE.value:
        shares = routing.shares[choices]
        experts.choose(x[: op.width], op.normalized, weight, routing.experts[choices], shares)
    elif op.opcode == Opcode.SPREAD.value:
        rowwise.copy(scratch.values[routing.sources[row] // op.top_k][op.input :], op.width, out)
    elif op.opcode == Opcode.COMBINE.value:
        shares = routing.shares[choices]
        experts.combine(scratch.values, op.input, routing.places[choices], shares, op.width, out)
    if op.matrix != NONE:
        expert = routing.experts[routing.sources[row]] if op.by_choice else 0
        pack_input(program.matrices[op.matrix + expert], out, scratch.packed[row])


@inlined
def _cache_kv(
    worker: Worker, op: Any, constants: Floats, step: Step, cache: Cache, values: Floats, row: int
) -> None:
    shape = cache.layers[op.layer]
    _norm_and_rotate(op, constants, op.weight, op.pairs, values, op.input, shape.heads)
    if op.period:
        growth = 1 + op.scale * math.log(1 + step.positions[row] // op.period)
        rowwise.scaled_copy(values[op.input :], growth, shape.heads * op.width, values[op.input :])
    if op.keys != NONE:
        _norm_and_rotate(op, constants, op.key_weight, op.pairs, values, op.keys, shape.kv_heads)
        _norm_and_rotate(op, constants, op.value_weight, 0, values, op.values, shape.kv_heads)
        paged.write(worker, cache, step, op.layer, row, values[op.keys :], values[op.values :])


@routine
def _norm_and_rotate(
    op: Any, constants: Floats, weight: int, pairs: int, values: Floats, column: int, heads: int
) -> None:
    for head in range(heads):
        vector = values[column + head * op.width :]
        if weight != NONE:
            rowwise.rms_norm(vector, constants[weight:][: op.width], op.epsilon, vector)
        if pairs:
            rowwise.rotate(vector, values[op.angles :], pairs)


@routine
def own_states(step: Step, states: Floats, layer: int, sequence: int) -> tuple[range, Any, Any]:
    """A sequence's rows, the state that it reads, and the one that it writes."""
    rows = range(np.int64(step.row_starts[sequence]), np.int64(step.row_starts[sequence + 1]))
    slots = step.state_slots[sequence]
    return rows, states[slots[0], layer], states[slots[1], layer]
