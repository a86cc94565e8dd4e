"""Loading a family's weights, and its adapters, as the kernels' matrices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.disk_cache import cached
from serve_app.backends.cpu.experts import read_expert_stacks
from serve_app.backends.cpu.packing import Packer, part_starts, stacks
from serve_app.backends.parameters import (
    read_delta,
    read_norms,
    read_other_tables,
    read_vectors,
)
from serve_app.backends.reading import (
    checked_adapters,
    merge_adapter,
    read_embedding_and_head,
    read_linear,
    read_table,
)
from serve_app.kernels.cpu.matrix import DESCRIPTOR, Matrix, NumberType
from serve_app.kernels.cpu.memory import Arena
from serve_app.models.graph import Graph
from serve_app.models.ops import Experts, GatedDelta, Linear
from serve_app.weights.lora import Adapter


class CpuWeights:
    """The weights of each op. It owns the matrices whose addresses a `Program` holds."""

    def __init__(self, graph: Graph, context: LoadContext) -> None:
        self._team = context.team
        adapters = checked_adapters(context, graph)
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
        self.set_adapters(adapters)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def set_adapters(self, adapters: Sequence[Adapter]) -> None:
        """`lora` gets [adapters, 2] descriptors for each op. With no pair, they have no tiles."""
        arena = Arena()
        matrices = []
        lora = {linear: np.zeros((len(adapters), 2), DESCRIPTOR) for linear in self.linears}
        for linear, descriptors in lora.items():
            *starts, rows = part_starts(linear.modules.values())
            first_rows = dict(zip(linear.modules, starts, strict=True))
            for index, adapter in enumerate(adapters):
                for half, values in enumerate(merge_adapter(adapter, first_rows, rows) or ()):
                    matrix = Matrix(len(values), values.shape[1], NumberType.FLOAT32, arena)
                    matrix.fill(0, values, self._team)
                    matrices.append(matrix)
                    descriptors[index, half] = matrix.descriptor()
        self.lora = lora
        self._low_rank = matrices


def _take(matrices: Iterator[Matrix], *widths: int) -> list[Matrix]:
    """As many as hold modules of these outputs."""
    taken: list[Matrix] = []
    while sum(matrix.rows for matrix in taken) < part_starts(widths)[-1]:
        taken.append(next(matrices))
    return taken


def _pack(graph: Graph, context: LoadContext) -> list[Matrix]:
    """The linear ops' matrices, the experts', the tables, and the head unless it is the last."""
    packer = Packer(context)
    float_packer = Packer(
        replace(context, config=replace(context.config, quantize="none", bfloat16_products=False))
    )
    checkpoint = context.checkpoint
    table_weights = read_other_tables(checkpoint, graph) + read_embedding_and_head(
        checkpoint, graph
    )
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
