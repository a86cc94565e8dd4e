"""A whole forward pass as one kernel, which walks a table of instructions.

Starting the threads takes longer than many an op, so a step starts them once. And since a model is
only data here, one compiled kernel serves every family.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import bidirectional, experts, paged, rowwise
from serve_app.kernels.cpu.experts import END, EXPERT, FIRST, Routing
from serve_app.kernels.cpu.instructions import NONE, Opcode
from serve_app.kernels.cpu.jit import inlined, kernel, routine
from serve_app.kernels.cpu.linear import multiply, pack_input, rows_at
from serve_app.kernels.cpu.paged import Cache, Step
from serve_app.kernels.cpu.team import START, STOP, THREAD, Worker, claim, lap

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

LINEAR_TIME, ATTENTION_TIME, ROWWISE_TIME = range(3)


class Program(NamedTuple):
    """A model, as the kernel takes it."""

    instructions: NDArray[np.void]
    matrices: NDArray[np.void]  # descriptors
    constants: Floats  # the norms' weights, the sinks and RoPE's frequencies, end to end
    adapters: NDArray[np.void]  # [linear ops, adapters, 2] descriptors of LoRA's A and B


class Scratch(NamedTuple):
    """The kernel's working memory."""

    values: Floats  # [rows, columns]
    packed: Floats  # [rows, widest input]: the input of the next product
    low_rank: Floats  # [rows, highest rank]
    heads: Floats  # [threads, room for one head of one sequence], for `ATTEND_ALL`
    routing: Routing
    nanoseconds: NDArray[np.int64]  # by kind of work, summed over all steps


@kernel
def run_program(
    worker: Worker,
    program: Program,
    step: Step,
    scratch: Scratch,
    cache: Cache,
    adapters: Ints,  # [2, rows]: each row's adapter or NONE, before and after the gathering
    logits: Floats,  # [logit rows, padded vocabulary]
) -> None:
    values = scratch.values
    for index in range(len(program.instructions)):
        op = program.instructions[index]
        rows = len(step.logit_rows) if op.gathered else len(step.positions)
        if op.by_choice:
            rows *= op.top_k
        if op.opcode < Opcode.ATTEND.value:
            while claim(worker, rows):
                _run_on_rows(worker, op, program, step, scratch, cache)
            work = ROWWISE_TIME
        elif op.opcode == Opcode.ATTEND.value:
            columns = op.input, op.output
            sinks = program.constants[op.weight :][: op.width]
            paged.attend(
                worker, cache, step, op.layer, values, columns, op.scale, op.window, op.cap, sinks
            )
            work = ATTENTION_TIME
        elif op.opcode == Opcode.ATTEND_ALL.value:
            _attend_all(worker, op, step.row_starts, scratch, cache.heads)
            work = ATTENTION_TIME
        elif op.opcode == Opcode.ADAPT.value:
            _adapt(worker, op, program.adapters[op.lora], scratch, adapters[op.gathered], rows)
            work = LINEAR_TIME
        elif op.opcode == Opcode.SORT.value:
            while claim(worker, 1):
                experts.sort(scratch.routing, rows)
            work = ROWWISE_TIME
        elif op.by_choice:
            _multiply_by_experts(worker, op, program.matrices, scratch, rows)
            work = LINEAR_TIME
        else:
            is_last = op.opcode == Opcode.LOGITS.value
            out = rows_at(logits, 0) if is_last else rows_at(values, op.output)
            matrix = program.matrices[op.matrix]
            multiply(worker, matrix, rows_at(scratch.packed, 0), out, 0, rows, False)
            work = LINEAR_TIME
        lap(worker, scratch.nanoseconds, work)


@routine
def _run_on_rows(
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
        keys = values[op.keys :]
        _norm_and_rotate(op, program.constants, op.weight, values, x, cache.heads)
        _norm_and_rotate(op, program.constants, op.key_weight, values, keys, cache.pages.shape[2])
        if op.period:
            growth = 1 + op.scale * math.log(1 + step.positions[row] // op.period)
            rowwise.scaled_copy(x, growth, cache.heads * op.width, x)
        paged.write(worker, cache, step, op.layer, row, keys, values[op.values :])
    elif op.opcode == Opcode.ANGLES.value:
        first = op.weight + step.long_ropes[step.sequences[row]] * op.pairs
        frequencies = program.constants[first:][: op.pairs]
        rowwise.rotary_angles(step.positions[row], frequencies, op.scale, out)
    elif op.opcode == Opcode.GATHER.value:
        rowwise.copy(scratch.values[step.logit_rows[row]][op.input :], op.width, out)
    elif op.opcode == Opcode.CHOOSE.value:
        shares = routing.shares[choices]
        experts.choose(x[: op.width], op.normalized, routing.experts[choices], shares)
    elif op.opcode == Opcode.SPREAD.value:
        rowwise.copy(scratch.values[routing.sources[row] // op.top_k][op.input :], op.width, out)
    elif op.opcode == Opcode.COMBINE.value:
        shares = routing.shares[choices]
        experts.combine(scratch.values, op.input, routing.places[choices], shares, op.width, out)
    if op.matrix != NONE:
        expert = routing.experts[routing.sources[row]] if op.by_choice else 0
        pack_input(program.matrices[op.matrix + expert], out, scratch.packed[row])


@routine
def _norm_and_rotate(
    op: Any, constants: Floats, weight: int, values: Floats, heads: Floats, count: int
) -> None:
    for head in range(count):
        vector = heads[head * op.width :]
        if weight != NONE:
            rowwise.rms_norm(vector, constants[weight:][: op.width], op.epsilon, vector)
        if op.angles != NONE:
            rowwise.rotate(vector, values[op.angles :], op.pairs)


@inlined
def _attend_all(worker: Worker, op: Any, row_starts: Ints, scratch: Scratch, heads: int) -> None:
    while claim(worker, (len(row_starts) - 1) * heads):
        for item in range(worker[START], worker[STOP]):
            sequence, head = divmod(item, heads)
            rows = scratch.values[row_starts[sequence] : row_starts[sequence + 1]]
            at = head * op.width
            columns = op.input + at, op.keys + at, op.values + at, op.output + at
            bidirectional.attend(rows, columns, op.width, op.scale, scratch.heads[worker[THREAD]])


@inlined
def _multiply_by_experts(
    worker: Worker, op: Any, matrices: NDArray[np.void], scratch: Scratch, choices: int
) -> None:
    """As many stages as there could be groups, of which the last may be empty.

    A late thread reads a later layer's groups here, and must still count the same stages.
    """
    packed = rows_at(scratch.packed, 0)
    out = rows_at(scratch.values, op.output)
    for index in range(min(choices, op.width)):
        group = scratch.routing.groups[index]
        matrix = matrices[op.matrix + group[EXPERT]]
        multiply(worker, matrix, packed, out, np.int64(group[FIRST]), np.int64(group[END]), False)


@inlined
def _adapt(
    worker: Worker, op: Any, pairs: NDArray[np.void], scratch: Scratch, adapters: Ints, rows: int
) -> None:
    """Neighbouring rows with the same adapter are multiplied together."""
    x = rows_at(scratch.values, op.input)
    low_rank = rows_at(scratch.low_rank, 0)
    out = rows_at(scratch.values, op.output)
    start = 0
    for end in range(1, rows + 1):
        adapter = adapters[start]
        if end == rows or adapters[end] != adapter:
            if adapter != NONE:
                multiply(worker, pairs[adapter, 0], x, low_rank, start, end, False)
                multiply(worker, pairs[adapter, 1], low_rank, out, start, end, True)
            start = end
