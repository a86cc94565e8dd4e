"""The fused runner: packs a batch into arrays, and runs the decoder kernel on it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from serve_app.config import ModelConfig
from serve_app.engine.runner import Chunk
from serve_app.kernels.cpu.attention import PAGE
from serve_app.kernels.cpu.decoder import Scratch, Step, forward
from serve_app.kernels.cpu.matrix import padded
from serve_app.kernels.cpu.memory import lazy_zeros
from serve_app.kernels.cpu.team import Team
from serve_app.runners.budget import kv_block_count
from serve_app.runners.fused.architecture import Architecture
from serve_app.runners.fused.weights import Weights
from serve_app.weights.checkpoint import read_json
from serve_app.weights.tensors import Tensors

_RUN_ROWS = 24  # query rows that share one pass over a head's keys and values


class FusedRunner:
    name, device = "fused", "cpu"
    block_size = PAGE

    def __init__(self, folder: Path, config: ModelConfig, team: Team) -> None:
        self._arch = arch = Architecture.from_config(read_json(folder / "config.json"))
        self._team = team
        self.weights = Weights(arch, Tensors(folder), config.quantize, team)
        self.max_context = min(arch.max_context, config.max_context or arch.max_context)
        self.max_step_tokens = max(128, 2 * config.max_batch)

        # Weights as stored promise transformers' float32 results, so their cache is float32 too.
        dtype = np.dtype(np.float32 if config.quantize == "none" else np.uint16)
        block = (arch.layers, arch.kv_heads, 2, PAGE * padded(arch.head_dim))
        self.block_bytes = math.prod(block) * dtype.itemsize
        self.block_count = kv_block_count(config, self.block_bytes, -(-self.max_context // PAGE))
        self._cache = lazy_zeros((self.block_count, *block), dtype, huge_pages=True)

        self._run_tokens = max(1, _RUN_ROWS * arch.kv_heads // arch.heads)
        self.nanoseconds = np.zeros(3, np.int64)  # by the decoder kernel's parts
        self._scratch = self._make_scratch()
        self._logits = lazy_zeros((self.max_step_tokens, self.weights.head.rows), np.float32)

    def forward(self, batch: Sequence[Chunk]) -> NDArray[np.float32]:
        step = self._pack(batch)
        tokens = np.array([token for chunk in batch for token in chunk.tokens], np.int32)
        self._scratch.hidden[: len(tokens)] = self.weights.embedding.read(tokens)
        logits = self._logits[: len(step.wanted)]
        self._team.run(forward, self.weights.model, step, self._scratch, self._cache, logits)
        return np.ascontiguousarray(logits[:, : self._arch.vocabulary])

    def _pack(self, batch: Sequence[Chunk]) -> Step:
        positions: list[int] = []
        sequences: list[int] = []
        wanted: list[int] = []
        runs: list[tuple[int, int]] = []
        tables = np.zeros((len(batch), max(len(chunk.blocks) for chunk in batch)), np.int32)
        for index, chunk in enumerate(batch):
            first, end, size = len(positions), len(positions) + len(chunk.tokens), self._run_tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            sequences += [index] * len(chunk.tokens)
            wanted += range(end - chunk.logits, end)
            runs += [(row, min(size, end - row)) for row in range(first, end, size)]
            tables[index, : len(chunk.blocks)] = chunk.blocks
        return Step(
            positions=np.array(positions, np.int32),
            sequences=np.array(sequences, np.int32),
            tables=tables,
            runs=np.array(runs, np.int32),
            wanted=np.array(wanted, np.int32),
        )

    def _make_scratch(self) -> Scratch:
        arch, rows, threads = self._arch, self.max_step_tokens, self._team.size
        matrices = self.weights.layers[0]
        run_rows = self._run_tokens * arch.heads // arch.kv_heads

        def floats(*shape: int) -> NDArray[np.float32]:
            return lazy_zeros(shape, np.float32)

        def spaced(size: int) -> int:
            # An odd number of cache lines: rows a power of two apart would evict each other.
            return padded(size) + 16

        return Scratch(
            every_row=np.arange(rows, dtype=np.int32),
            hidden=floats(rows, padded(arch.hidden)),
            angles=floats(rows, 2, arch.head_dim // 2),
            staged=floats(rows, spaced(max(matrix.columns for matrix in matrices))),
            product=floats(rows, spaced(max(matrix.rows for matrix in matrices))),
            attended=floats(rows, padded(arch.heads * arch.head_dim)),
            normed=floats(threads, padded(arch.hidden)),
            queries=floats(threads, run_rows, padded(arch.head_dim)),
            scores=floats(threads, run_rows, spaced(self.max_context)),
            narrowed=lazy_zeros((threads, 64), self._cache.dtype),
            nanoseconds=self.nanoseconds,
        )
