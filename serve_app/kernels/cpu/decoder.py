"""The whole forward pass of a Llama-shaped decoder, as one kernel: one thread launch a step."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import attention, rowwise
from serve_app.kernels.cpu.attention import PAGE
from serve_app.kernels.cpu.jit import kernel, routine
from serve_app.kernels.cpu.linear import multiply, stage
from serve_app.kernels.cpu.team import START, STOP, THREAD, Worker, claim, lap

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

QKV, OUTPUT, GATE_UP, DOWN = range(4)  # a layer's matrices
LINEAR, ATTENTION, ROWWISE = range(3)  # the parts that a step's time is charged to


class Model(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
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


class Step(NamedTuple):
    """A packed batch. Each row is one token."""

    positions: Ints  # [rows]
    sequences: Ints  # [rows], an index into `tables`
    tables: Ints  # [sequences, blocks]
    runs: Ints  # [runs, 2]: first row and row count of neighbouring tokens that attend together
    wanted: Ints  # rows to give logits for


class Scratch(NamedTuple):
    every_row: Ints  # 0, 1, 2, ...
    hidden: Floats  # [rows, padded hidden], the residual stream; starts as the embeddings
    angles: Floats  # [rows, 2, head_dim / 2]
    staged: Floats  # [rows, widest input]
    product: Floats  # [rows, widest output]
    attended: Floats  # [rows, padded heads * head_dim]
    normed: Floats  # [threads, padded hidden]
    queries: Floats  # [threads, rows of a run * group, padded head_dim]
    scores: Floats  # [threads, rows of a run * group, context]
    narrowed: NDArray[Any]  # [threads, at least 16] of the cache's type
    nanoseconds: NDArray[np.int64]  # by part, summed over all steps


@kernel
def forward(
    worker: Worker,
    model: Model,
    step: Step,
    scratch: Scratch,
    cache: NDArray[Any],  # [blocks, layers, kv_heads, 2, page]
    logits: Floats,  # [wanted, padded vocabulary]
) -> None:
    staged, product = scratch.staged, scratch.product
    rows = scratch.every_row[: len(step.positions)]  # row i of `product` belongs to token rows[i]
    while claim(worker, len(rows)):
        for i in range(worker[START], worker[STOP]):
            position, angles = step.positions[i], scratch.angles[i]
            rowwise.rotary_angles(position, model.frequencies, model.rotary_scale, angles)
            product[i, : scratch.hidden.shape[1]] = 0

    for layer in range(len(model.matrices)):
        matrices, norms = model.matrices[layer], model.norms[layer]
        _add_and_norm(worker, model, scratch, rows, norms[0], matrices[QKV])
        _multiply(worker, scratch, matrices[QKV], product, len(rows))

        while claim(worker, len(rows)):
            for i in range(worker[START], worker[STOP]):
                _rotate_and_cache(worker, model, step, scratch, cache, layer, i)
        lap(worker, scratch.nanoseconds, ROWWISE)
        while claim(worker, model.kv_heads * len(step.runs)):
            for item in range(worker[START], worker[STOP]):
                head, run = divmod(item, len(step.runs))
                _attend(worker, model, step, scratch, cache, layer, head, step.runs[run])
        lap(worker, scratch.nanoseconds, ATTENTION)

        if layer == len(model.matrices) - 1:
            rows = step.wanted  # the cache is complete, and nothing else needs the other tokens
        while claim(worker, len(rows)):
            for i in range(worker[START], worker[STOP]):
                stage(matrices[OUTPUT], scratch.attended[rows[i]], staged[i])
        _multiply(worker, scratch, matrices[OUTPUT], product, len(rows))

        _add_and_norm(worker, model, scratch, rows, norms[1], matrices[GATE_UP])
        _multiply(worker, scratch, matrices[GATE_UP], product, len(rows))
        while claim(worker, len(rows)):
            for i in range(worker[START], worker[STOP]):
                rowwise.silu_gate(product[i], matrices[DOWN].columns)
                stage(matrices[DOWN], product[i], staged[i])
        _multiply(worker, scratch, matrices[DOWN], product, len(rows))

    _add_and_norm(worker, model, scratch, rows, model.final_norm, model.head[0])
    _multiply(worker, scratch, model.head[0], logits, len(rows))


@routine
def _multiply(worker: Worker, scratch: Scratch, matrix: Any, out: Floats, rows: int) -> None:
    lap(worker, scratch.nanoseconds, ROWWISE)
    multiply(worker, matrix, scratch.staged, out, rows)
    lap(worker, scratch.nanoseconds, LINEAR)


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
            stage(matrix, normed, scratch.staged[i])


@routine
def _rotate_and_cache(
    worker: Worker,
    model: Model,
    step: Step,
    scratch: Scratch,
    cache: NDArray[Any],
    layer: int,
    row: int,
) -> None:
    qkv, size = scratch.product[row], model.head_dim
    for kind, (start, count) in enumerate(((0, model.heads), (model.key_start, model.kv_heads))):
        for head in range(count):
            vector = qkv[start + head * size :]
            if model.head_norms.shape[2]:
                rowwise.rms_norm(vector, model.head_norms[layer, kind], model.epsilon, vector)
            rowwise.rotate(vector, scratch.angles[row])
    page, slot = divmod(step.positions[row], PAGE)
    pairs = cache[step.tables[step.sequences[row], page], layer]
    for head in range(model.kv_heads):
        key = qkv[model.key_start + head * size :][:size]
        value = qkv[model.value_start + head * size :][:size]
        attention.write(pairs[head], slot, key, value, scratch.narrowed[worker[THREAD]])


@routine
def _attend(
    worker: Worker,
    model: Model,
    step: Step,
    scratch: Scratch,
    cache: NDArray[Any],
    layer: int,
    head: int,
    run: Ints,
) -> None:
    first, size, group = run[0], model.head_dim, model.heads // model.kv_heads
    queries = scratch.queries[worker[THREAD]][: run[1] * group]
    scale = np.float32(size**-0.5)
    for i in range(len(queries)):
        query = scratch.product[first + i // group][(head * group + i % group) * size :]
        for d in range(size):
            queries[i, d] = query[d] * scale
    pages = attention.locate(cache, step.tables[step.sequences[first]], layer, head)
    position, window = step.positions[first], model.windows[layer]
    attention.attend(pages, queries, size, group, position, window, scratch.scores[worker[THREAD]])
    for i in range(len(queries)):
        result = scratch.attended[first + i // group][(head * group + i % group) * size :]
        for d in range(size):
            result[d] = queries[i, d]
