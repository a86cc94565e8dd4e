"""A family on the CPU kernels."""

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
        self._vocabulary = graph.head.embedding.vocabulary
        self._embedding_scale = np.float32(graph.nodes[0].scale)
        self._logits_scale = np.float32(graph.nodes[-1].scale)

        compiler = Compiler(graph, self.weights)
        self.program = compiler.program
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
        embedded = self.weights.embedding.read(batch.tokens)
        rows, width = embedded.shape
        np.multiply(embedded, self._embedding_scale, out=self.scratch.values[:rows, :width])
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
