"""A whole forward pass as one kernel, which walks a table of instructions.

Starting the threads takes longer than many an op, so a step starts them once. And since a model is
only data here, one compiled kernel serves every family.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import bidirectional, delta, experts, paged
from serve_app.kernels.cpu.experts import END, EXPERT, FIRST
from serve_app.kernels.cpu.instructions import NONE, Opcode, Program, Scratch
from serve_app.kernels.cpu.jit import inlined, kernel
from serve_app.kernels.cpu.linear import multiply, rows_at
from serve_app.kernels.cpu.paged import Cache, Step
from serve_app.kernels.cpu.row_stage import own_states, run_on_rows
from serve_app.kernels.cpu.team import START, STOP, THREAD, Worker, claim, lap, start_helpers

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

LINEAR_TIME, ATTENTION_TIME, ROWWISE_TIME = range(3)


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
    start_helpers(worker)
    values = scratch.values
    for index in range(len(program.instructions)):
        op = program.instructions[index]
        rows = len(step.logit_rows) if op.gathered else len(step.positions)
        if op.by_choice:
            rows *= op.top_k
        if op.opcode < Opcode.ATTEND.value:
            while claim(worker, rows):
                run_on_rows(worker, op, program, step, scratch, cache)
            work = ROWWISE_TIME
        elif op.opcode == Opcode.ATTEND.value:
            columns = op.input, op.output
            sinks = program.constants[op.weight :][: op.width]
            options = op.scale, op.window, op.cap, sinks, op.sees_ahead != 0
            paged.attend(worker, cache, step, op.layer, values, columns, *options)
            work = ATTENTION_TIME
        elif op.opcode == Opcode.ATTEND_ALL.value:
            _attend_all(worker, op, step.row_starts, scratch, cache.layers[0].heads)
            work = ATTENTION_TIME
        elif op.opcode == Opcode.DELTA.value:
            _update_states(worker, op, program.constants, step, values, cache.states)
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
def _update_states(
    worker: Worker, op: Any, constants: Floats, step: Step, values: Floats, states: Floats
) -> None:
    while claim(worker, len(step.state_slots) * op.value_heads):
        for item in range(worker[START], worker[STOP]):
            sequence, head = divmod(item, op.value_heads)
            rows, old, new = own_states(step, states, op.layer, sequence)
            delta.update(op, constants, values, head, rows, old, new)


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
        multiply(worker, matrix, packed, out, group[FIRST], group[END], False)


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
