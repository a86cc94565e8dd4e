"""The whole forward pass of a Llama-shaped decoder, as one kernel: one thread launch a step."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import paged, rowwise
from serve_app.kernels.cpu.jit import kernel, routine
from serve_app.kernels.cpu.linear import multiply, stage
from serve_app.kernels.cpu.paged import Cache, Step
from serve_app.kernels.cpu.team import START, STOP, THREAD, Worker, claim, lap

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

QKV, OUTPUT, GATE_UP, DOWN = range(4)  # a layer's matrices
LINEAR, ATTENTION, ROWWISE = range(3)  # the parts that a step's time is charged to


class Model(NamedTuple):
    key_start: int  # where keys and values begin in the output of QKV
    value_start: int
    epsilon: float
    rotary_scale: float
    frequencies: Floats  # [head_dim / 2]
    windows: Ints  # [layers], how far back each attends
    matrices: NDArray[np.void]  # [layers, 4] descriptors
    norms: Floats  # [layers, 2, hidden]: before attention, before the MLP
    head_norms: Floats  # [layers, 2, head_dim or 0]: of queries, of keys
    final_norm: Floats
    head: NDArray[np.void]  # one descriptor
    adapters: NDArray[np.void]  # [adapters, layers, 4, 2] descriptors of LoRA's A and B


class Scratch(NamedTuple):
    every_row: Ints  # 0, 1, 2, ...
    hidden: Floats  # [rows, padded hidden], the residual stream; starts as the embeddings
    angles: Floats  # [rows, 2, head_dim / 2]
    staged: Floats  # [rows, widest input]
    product: Floats  # [rows, widest output]
    attended: Floats  # [rows, padded heads * head_dim]
    normed: Floats  # [threads, padded hidden]
    inputs: Floats  # `staged` as floats, where there are adapters
    low_rank: Floats  # [rows, highest rank]
    nanoseconds: NDArray[np.int64]  # by part, summed over all steps


@kernel
def forward(
    worker: Worker,
    model: Model,
    step: Step,
    scratch: Scratch,
    cache: Cache,
    adapters: Ints,  # [rows], each token's adapter, or -1
    logits: Floats,  # [wanted, padded vocabulary]
) -> None:
    product, scale = scratch.product, cache.head_dim**-0.5
    rows = scratch.every_row[: len(step.positions)]  # row i of `product` belongs to token rows[i]
    while claim(worker, len(rows)):
        for i in range(worker[START], worker[STOP]):
            position, angles = step.positions[i], scratch.angles[i]
            rowwise.rotary_angles(position, model.frequencies, model.rotary_scale, angles)
            product[i, : scratch.hidden.shape[1]] = 0

    for layer in range(len(model.matrices)):
        matrices, norms = model.matrices[layer], model.norms[layer]
        _add_and_norm(worker, model, scratch, rows, norms[0], matrices[QKV])
        _project(worker, model, scratch, rows, adapters, layer, QKV)

        while claim(worker, len(rows)):
            for i in range(worker[START], worker[STOP]):
                _rotate(model, cache, layer, product[i], scratch.angles[i])
                keys, values = product[i][model.key_start :], product[i][model.value_start :]
                paged.write(worker, cache, step, layer, i, keys, values)
        lap(worker, scratch.nanoseconds, ROWWISE)
        window = model.windows[layer]
        paged.attend(worker, cache, step, layer, product, scale, window, scratch.attended)
        lap(worker, scratch.nanoseconds, ATTENTION)

        if layer == len(model.matrices) - 1:
            rows = step.wanted  # the cache is complete, and nothing else needs the other tokens
        while claim(worker, len(rows)):
            for i in range(worker[START], worker[STOP]):
                _stage(scratch, matrices[OUTPUT], scratch.attended[rows[i]], i)
        _project(worker, model, scratch, rows, adapters, layer, OUTPUT)

        _add_and_norm(worker, model, scratch, rows, norms[1], matrices[GATE_UP])
        _project(worker, model, scratch, rows, adapters, layer, GATE_UP)
        while claim(worker, len(rows)):
            for i in range(worker[START], worker[STOP]):
                rowwise.silu_gate(product[i], matrices[DOWN].inputs)
                _stage(scratch, matrices[DOWN], product[i], i)
        _project(worker, model, scratch, rows, adapters, layer, DOWN)

    _add_and_norm(worker, model, scratch, rows, model.final_norm, model.head[0])
    multiply(worker, model.head[0], scratch.staged, logits, 0, len(rows), False)
    lap(worker, scratch.nanoseconds, LINEAR)


@routine
def _project(
    worker: Worker,
    model: Model,
    scratch: Scratch,
    rows: Ints,
    adapters: Ints,
    layer: int,
    which: int,
) -> None:
    """Multiply the staged rows by a layer's matrix, and by the LoRA adapter that each has."""
    lap(worker, scratch.nanoseconds, ROWWISE)
    matrix, product = model.matrices[layer, which], scratch.product
    multiply(worker, matrix, scratch.staged, product, 0, len(rows), False)
    start = 0
    for end in range(1, len(rows) + 1):
        adapter = adapters[rows[start]]
        if end == len(rows) or adapters[rows[end]] != adapter:
            if adapter >= 0:
                pair = model.adapters[adapter, layer, which]
                multiply(worker, pair[0], scratch.inputs, scratch.low_rank, start, end, False)
                multiply(worker, pair[1], scratch.low_rank, product, start, end, True)
            start = end
    lap(worker, scratch.nanoseconds, LINEAR)


@routine
def _stage(scratch: Scratch, matrix: Any, row: Floats, i: int) -> None:
    stage(matrix, row, scratch.staged[i])
    if len(scratch.inputs):
        for column in range(matrix.inputs):
            scratch.inputs[i, column] = row[column]


@routine
def _add_and_norm(
    worker: Worker, model: Model, scratch: Scratch, rows: Ints, weight: Floats, matrix: Any
) -> None:
    """Add the last product to the residual stream, and stage its norm as `matrix`'s input."""
    normed = scratch.normed[worker[THREAD]]
    while claim(worker, len(rows)):
        for i in range(worker[START], worker[STOP]):
            hidden = scratch.hidden[rows[i]]
            rowwise.add(hidden, scratch.product[i], len(hidden))
            rowwise.rms_norm(hidden, weight, model.epsilon, normed)
            _stage(scratch, matrix, normed, i)


@routine
def _rotate(model: Model, cache: Cache, layer: int, qkv: Floats, angles: Floats) -> None:
    kv_heads = cache.pages.shape[2]
    for kind, (start, count) in enumerate(((0, cache.heads), (model.key_start, kv_heads))):
        for head in range(count):
            vector = qkv[start + head * cache.head_dim :]
            if model.head_norms.shape[2]:
                rowwise.rms_norm(vector, model.head_norms[layer, kind], model.epsilon, vector)
            rowwise.rotate(vector, angles)
