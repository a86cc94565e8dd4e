"""The fused runner: packs a batch into arrays, and runs the decoder kernel on it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.runner import Chunk
from serve_app.errors import UnsupportedError
from serve_app.kernels.cpu.attention import PAGE
from serve_app.kernels.cpu.decoder import Scratch, forward
from serve_app.kernels.cpu.matrix import padded
from serve_app.kernels.cpu.memory import lazy_zeros
from serve_app.runners.cpu_cache import AttentionShape, make_cache, pack_step, spaced
from serve_app.runners.fused.architecture import Architecture
from serve_app.runners.fused.weights import Weights
from serve_app.runners.source import Source
from serve_app.weights.checkpoint import read_json


class FusedRunner:
    name, device = "fused", "cpu"
    block_size, shares_blocks = PAGE, True

    def __init__(self, source: Source) -> None:
        if source.config.compute_device != "cpu":
            raise UnsupportedError("it computes on a CPU only")
        self._arch = arch = Architecture.from_config(read_json(source.folder / "config.json"))
        self._team = source.team
        self.weights = Weights(arch, source)
        self.max_context, self.max_step_tokens = source.card.max_context, source.step_tokens
        self._shape = AttentionShape(arch.layers, arch.heads, arch.kv_heads, arch.head_dim)
        self._cache = make_cache(source, self._shape)
        self.block_count = len(self._cache.pages)
        self._adapters = {None: -1} | {name: i for i, name in enumerate(source.adapters)}
        self.nanoseconds = np.zeros(3, np.int64)  # by the decoder kernel's parts
        self._scratch = self._make_scratch()
        self._logits = lazy_zeros((self.max_step_tokens, self.weights.head.rows), np.float32)

    def forward(self, batch: Sequence[Chunk]) -> NDArray[np.float32]:
        step = pack_step(batch, self._shape.run_tokens)
        tokens = np.array([token for chunk in batch for token in chunk.tokens], np.int32)
        adapters = np.array([self._adapters[chunk.job.adapter] for chunk in batch], np.int32)
        self._scratch.hidden[: len(tokens)] = self.weights.embedding.read(tokens)
        logits = self._logits[: len(step.wanted)]
        state = self._scratch, self._cache, adapters[step.sequences]
        self._team.run(forward, self.weights.model, step, *state, logits)
        return np.ascontiguousarray(logits[:, : self._arch.vocabulary])

    def _make_scratch(self) -> Scratch:
        arch, model, rows = self._arch, self.weights.model, self.max_step_tokens
        columns = max(model.matrices["columns"].max(), self.weights.head.columns)

        def floats(*shape: int) -> NDArray[np.float32]:
            return lazy_zeros(shape, np.float32)

        return Scratch(
            every_row=np.arange(rows, dtype=np.int32),
            hidden=floats(rows, padded(arch.hidden)),
            angles=floats(rows, 2, arch.head_dim // 2),
            staged=floats(rows, spaced(columns)),
            product=floats(rows, spaced(max(matrix.rows for matrix in self.weights.layers[0]))),
            attended=floats(rows, padded(arch.heads * arch.head_dim)),
            normed=floats(self._team.size, padded(arch.hidden)),
            inputs=floats(rows if len(model.adapters) else 0, spaced(columns)),
            low_rank=floats(rows, spaced(model.adapters[..., 1]["columns"].max(initial=0))),
            nanoseconds=self.nanoseconds,
        )
