"""A family on the CPU kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.cache import CpuCache, spaced
from serve_app.backends.cpu.compiler import Compiler
from serve_app.backends.cpu.sampler import CpuSampler
from serve_app.backends.cpu.weights import CpuWeights
from serve_app.engine.batch import Batch
from serve_app.kernels.cpu.memory import lazy_zeros
from serve_app.kernels.cpu.program import Scratch, run_program
from serve_app.models.graph import Graph
from serve_app.models.ops import Family


class CpuBackend:
    """Records a family's forward pass once, and runs that as one kernel a step."""

    def __init__(self, family: Family, context: LoadContext) -> None:
        graph = Graph(family)
        self.weights = CpuWeights(graph, context)
        self.cache_spec = graph.cache_spec
        self._cache = CpuCache(self.cache_spec, context)
        self.block_count = self._cache.block_count
        self.sampler = CpuSampler(context.team)
        self._team = context.team
        self._vocabulary = graph.head.embedding.rows
        self._embedding_scale = np.float32(graph.scale_of(graph.head.embedding))
        self._logits_scale = np.float32(graph.scale_of(graph.head))

        compiler = Compiler(graph, self.weights)
        self.program = compiler.program
        columns = compiler.embedding_columns
        self._token_column = columns[graph.head.embedding]
        self._position_column = columns[graph.position_table] if graph.position_table else 0
        rows = context.config.max_step_tokens
        widest_input = self.program.matrices["columns"].max()
        highest_rank = self.program.adapters[..., 1]["columns"].max(initial=0)
        self.scratch = Scratch(
            values=lazy_zeros((rows, spaced(compiler.columns.width)), np.float32),
            packed=lazy_zeros((rows, spaced(widest_input)), np.float32),
            low_rank=lazy_zeros((rows, spaced(highest_rank)), np.float32),
            nanoseconds=np.zeros(3, np.int64),
        )
        self._logits = lazy_zeros((rows, self.weights.head.rows), np.float32)

    def forward(self, batch: Batch) -> NDArray[np.float32]:
        self._set(
            self._token_column, self.weights.embedding.read(batch.tokens) * self._embedding_scale
        )
        if self.weights.positions is not None:
            self._set(self._position_column, self.weights.positions[batch.positions])
        adapters = np.tile(batch.row_adapters, (2, 1))
        adapters[1, : len(batch.logit_rows)] = adapters[0, batch.logit_rows]
        step = self._cache.step_for(batch)
        logits = self._logits[: len(batch.logit_rows)]
        self._team.run(
            run_program, self.program, step, self.scratch, self._cache.arrays, adapters, logits
        )
        if self._logits_scale != 1:
            logits *= self._logits_scale
        return np.ascontiguousarray(logits[:, : self._vocabulary])

    def _set(self, column: int, value: NDArray[Any]) -> None:
        rows, width = value.shape
        self.scratch.values[:rows, column : column + width] = value
