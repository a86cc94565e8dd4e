"""Loading a family's weights, and its adapters, as the kernels' matrices."""

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.disk_cache import cached
from serve_app.backends.cpu.packing import Packer, part_starts, stacks
from serve_app.backends.reading import (
    checked_adapters,
    merge_adapter,
    read_embedding_and_head,
    read_linear,
    read_norm,
    read_table,
)
from serve_app.kernels.cpu.matrix import DESCRIPTOR, Matrix, NumberType
from serve_app.kernels.cpu.memory import Arena
from serve_app.models.graph import Graph
from serve_app.models.ops import Linear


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
        self.linears: dict[Linear, list[Matrix]] = {}
        for linear in graph.ops(Linear):
            own = self.linears[linear] = [next(remaining)]
            if own[0].rows < part_starts(linear.modules.values())[-1]:
                own += [next(remaining) for _ in range(len(linear.modules) - 1)]
        self.embedding = next(remaining)
        self.head = next(remaining, self.embedding)
        self.positions = read_table(context.checkpoint, graph.position_table)
        self.token_types = read_table(context.checkpoint, graph.token_type_table)
        self.norms = {norm: read_norm(context.checkpoint, norm) for norm in graph.norms}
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


def _pack(graph: Graph, context: LoadContext) -> list[Matrix]:
    """The linear ops' matrices, the embedding, and the head unless that is the embedding."""
    packer = Packer(context)
    tables = [
        packer.pack([weight], is_table=True)
        for weight in read_embedding_and_head(context.checkpoint, graph)
    ]
    linears = [
        packer.pack(stack)
        for linear in graph.ops(Linear)
        for stack in stacks(read_linear(context.checkpoint, linear))
    ]
    return linears + tables
