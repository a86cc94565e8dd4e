"""Changing the CPU backend's adapters between two steps."""

from collections.abc import Sequence

import numpy as np

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.backend import CpuBackend
from serve_app.backends.cpu.cache import spaced
from serve_app.backends.cpu.compiler import Compiler
from serve_app.backends.cpu.packing import part_starts
from serve_app.backends.reading import merge_adapter
from serve_app.kernels.cpu.matrix import DESCRIPTOR, Matrix, NumberType
from serve_app.kernels.cpu.memory import Arena, lazy_zeros
from serve_app.models.graph import Graph
from serve_app.weights.lora import Adapter


class AdaptableCpuBackend(CpuBackend):
    """Its weights and its KV cache stay as they are, and its program is translated again."""

    def set_adapters(self, adapters: Sequence[Adapter], graph: Graph, context: LoadContext) -> None:
        arena = Arena()
        matrices = []
        lora = {linear: np.zeros((len(adapters), 2), DESCRIPTOR) for linear in self.weights.lora}
        for linear, descriptors in lora.items():
            *starts, rows = part_starts(linear.modules.values())
            first_rows = dict(zip(linear.modules, starts, strict=True))
            for index, adapter in enumerate(adapters):
                for half, values in enumerate(merge_adapter(adapter, first_rows, rows) or ()):
                    matrix = Matrix(len(values), values.shape[1], NumberType.FLOAT32, arena)
                    matrix.fill(0, values, context.team)
                    matrices.append(matrix)
                    descriptors[index, half] = matrix.descriptor()
        self.weights.lora = lora
        self.program = Compiler(graph, self.weights).program
        self._adapter_matrices = matrices  # the program holds only their addresses
        highest_rank = self.program.adapters[..., 1]["columns"].max(initial=0)
        low_rank = lazy_zeros((len(self.scratch.low_rank), spaced(highest_rank)), np.float32)
        self.scratch = self.scratch._replace(low_rank=low_rank)
        self._has_adapters = True
