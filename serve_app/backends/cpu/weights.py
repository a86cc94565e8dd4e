"""Loading a family's weights, and its adapters, as the kernels' matrices."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.disk_cache import cached
from serve_app.backends.cpu.experts import read_expert_stacks
from serve_app.backends.cpu.packing import Packer, part_starts, stacks
from serve_app.backends.parameters import (
    read_delta,
    read_norms,
    read_other_tables,
    read_tables,
    read_vectors,
)
from serve_app.backends.reading import (
    checked_adapters,
    merge_adapter,
    read_linear,
    read_table,
)
from serve_app.kernels.cpu.matrix import DESCRIPTOR, Matrix, NumberType
from serve_app.kernels.cpu.memory import Arena
from serve_app.models.graph import Graph
from serve_app.models.ops import Experts, GatedDelta, Linear


class CpuWeights:
    """The weights of each op. It owns the matrices whose addresses a `Program` holds."""

    def __init__(self, graph: Graph, context: LoadContext) -> None:
        self._context = context
        self._adapters = checked_adapters(context, graph)
        self._arena = Arena()
        self._low_rank: list[Matrix] = []
        self.matrices = cached(context, lambda: _pack(graph, context))
        remaining = iter(self.matrices)
        # A linear op has one matrix, or else one for each of its modules.
        self.linears = {op: _take(remaining, *op.modules.values()) for op in graph.ops(Linear)}
        # So have an expert's gate and up, which its down follows.
        self.experts = {
            op: [_take(remaining, op.inner, op.inner, op.width) for _ in range(op.count)]
            for op in graph.ops(Experts)
        }
        self.token_tables = {table: next(remaining) for table in graph.token_tables[1:]}
        self.embedding = self.token_tables[graph.embedding] = next(remaining)
        self.head = next(remaining, self.embedding)
        self.positions = read_table(context.checkpoint, graph.position_table)
        self.token_types = read_table(context.checkpoint, graph.token_type_table)
        self.norms = read_norms(context.checkpoint, graph)
        self.vectors = read_vectors(context.checkpoint, graph)
        self.deltas = {op: read_delta(context.checkpoint, op) for op in graph.ops(GatedDelta)}
        self.lora = {linear: self._load_lora(linear) for linear in self.linears}

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def _load_lora(self, linear: Linear) -> NDArray[np.void]:
        """[adapters, 2] descriptors. Those of an adapter that has no pair have no tiles."""
        *starts, rows = part_starts(linear.modules.values())
        first_rows = dict(zip(linear.modules, starts, strict=True))
        descriptors = np.zeros((len(self._adapters), 2), DESCRIPTOR)
        for index, adapter in enumerate(self._adapters):
            if pair := merge_adapter(adapter, first_rows, rows):
                descriptors[index] = [self._float_matrix(half).descriptor() for half in pair]
        return descriptors

    def _float_matrix(self, values: NDArray[np.float32]) -> Matrix:
        matrix = Matrix(len(values), values.shape[1], NumberType.FLOAT32, self._arena)
        matrix.fill(0, values, self._context.team)
        self._low_rank.append(matrix)
        return matrix


def _take(matrices: Iterator[Matrix], *widths: int) -> list[Matrix]:
    """As many as hold modules of these outputs."""
    taken: list[Matrix] = []
    while sum(matrix.rows for matrix in taken) < part_starts(widths)[-1]:
        taken.append(next(matrices))
    return taken


def _pack(graph: Graph, context: LoadContext) -> list[Matrix]:
    """The linear ops' matrices, the experts', the tables, and the head unless it is the last."""
    packer = Packer(context)
    float_packer = Packer(replace(context, config=replace(context.config, quantize="none")))
    checkpoint = context.checkpoint
    table_weights = read_other_tables(checkpoint, graph) + read_tables(checkpoint, graph)
    tables = [packer.pack([weight], is_table=True) for weight in table_weights]
    linears = [
        (float_packer if linear.keeps_floats else packer).pack(stack)
        for linear in graph.ops(Linear)
        for stack in stacks(read_linear(context.checkpoint, linear))
    ]
    experts = [
        packer.pack(stack)
        for op in graph.ops(Experts)
        for expert in read_expert_stacks(context.checkpoint, op)
        for stack in expert
    ]
    return linears + experts + tables
