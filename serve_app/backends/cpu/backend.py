"""A family on the CPU kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.cache import CpuCache, spaced
from serve_app.backends.cpu.compiler import Compiler
from serve_app.backends.cpu.sampler import CpuSampler
from serve_app.backends.cpu.weights import CpuWeights
from serve_app.backends.reading import checked_adapters
from serve_app.engine.batch import NO_ADAPTER, Batch
from serve_app.kernels.cpu.bidirectional import scratch_size
from serve_app.kernels.cpu.experts import empty_routing
from serve_app.kernels.cpu.instructions import Scratch
from serve_app.kernels.cpu.matrix import padded
from serve_app.kernels.cpu.memory import lazy_zeros
from serve_app.kernels.cpu.program import run_program
from serve_app.models.graph import Graph
from serve_app.models.ops import Experts, Family


class CpuBackend:
    """Records a family's forward pass once, and runs that as one kernel a step."""

    def __init__(self, family: Family, context: LoadContext) -> None:
        self._graph = graph = Graph(family, context.generates)
        self.weights = CpuWeights(graph, context)
        self._cache = CpuCache(graph.cache_spec, context)
        self.cache_spec = self._cache.spec
        self.block_count = self._cache.block_count
        self.sampler = CpuSampler(context.team)
        self._team = context.team
        self._embedding = graph.embedding
        self._table_scales = {t: np.float32(graph.scale_of(t)) for t in graph.token_tables}
        self._generates = context.generates
        self._logits_scale = np.float32(graph.scale_of(graph.head) if graph.head else 1)
        self._logits_cap = np.float32(graph.head.cap if graph.head else 0)

        compiler = Compiler(graph, self.weights)
        self.program = compiler.program
        self._columns = columns = compiler.embedding_columns
        self._position_column = columns[graph.position_table] if graph.position_table else 0
        self._hidden_column = compiler.hidden_column
        rows = context.max_rows(self.cache_spec)
        mixtures = graph.ops(Experts)
        choices = rows * max((op.top_k for op in mixtures), default=1)  # each has a row of scratch
        widest_input = self.program.matrices["columns"].max()
        one_head = scratch_size(self.cache_spec.shapes[0].head_dim, rows)
        self.scratch = Scratch(
            values=lazy_zeros(
                (choices, spaced(compiler.columns.width)), np.float32, huge_pages=True
            ),
            packed=lazy_zeros((choices, spaced(widest_input)), np.float32, huge_pages=True),
            low_rank=self._low_rank_scratch(rows),
            heads=lazy_zeros((context.team.size, padded(one_head)), np.float32),
            routing=empty_routing(choices, max((op.count for op in mixtures), default=0)),
            nanoseconds=np.zeros(3, np.int64),
        )
        self._has_adapters = bool(context.adapters)
        self._row_adapters = np.full((2, rows), NO_ADAPTER, np.int32)
        self._logits = lazy_zeros((rows, self.weights.head.rows if graph.head else 2), np.float32)

    def forward(self, batch: Batch) -> NDArray[np.float32]:
        for table, scale in self._table_scales.items():
            embedded = self.weights.token_tables[table].read(batch.tokens) * scale
            if batch.pictures and table is self._embedding:
                embedded[batch.image_rows, : table.width] = batch.image_vectors
            self._set(self._columns[table], embedded)
        if self.weights.positions is not None:
            positions = self.weights.positions[batch.positions].astype(np.float32, copy=False)
            if self.weights.token_types is not None:
                positions += self.weights.token_types[batch.token_types]
            self._set(self._position_column, positions)
        adapters = self._row_adapters
        if self._has_adapters:
            adapters[0, : len(batch.tokens)] = batch.row_adapters
            adapters[1, : len(batch.logit_rows)] = adapters[0, batch.logit_rows]
        step = self._cache.step_for(batch)
        logits = self._logits[: len(batch.logit_rows)]
        self._team.run(
            run_program, self.program, step, self.scratch, self._cache.arrays, adapters, logits
        )
        if not self._generates:
            return self.scratch.values[: len(logits), self._hidden_column :][
                :, : self._embedding.width
            ]
        if self._logits_scale != 1:
            logits *= self._logits_scale
        if self._logits_cap:
            logits /= self._logits_cap
            np.tanh(logits, out=logits)
            logits *= self._logits_cap
        return np.ascontiguousarray(logits[:, : self._embedding.rows])

    def set_adapters(self, context: LoadContext) -> None:
        """The weights and the KV cache stay as they are, and the program is translated again."""
        self.weights.set_adapters(checked_adapters(context, self._graph))
        self.program = Compiler(self._graph, self.weights).program
        low_rank = self._low_rank_scratch(len(self.scratch.low_rank))
        self.scratch = self.scratch._replace(low_rank=low_rank)
        self._has_adapters = True  # even with none left, the rows' last ones must be overwritten

    def _low_rank_scratch(self, rows: int) -> NDArray[np.float32]:
        highest_rank = self.program.adapters[..., 1]["columns"].max(initial=0)
        return lazy_zeros((rows, spaced(highest_rank)), np.float32)

    def _set(self, column: int, value: NDArray[Any]) -> None:
        rows, width = value.shape
        self.scratch.values[:rows, column : column + width] = value
