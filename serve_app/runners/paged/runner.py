"""The paged runner: a whole batch is one row of tokens for the transformers model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.runner import Chunk
from serve_app.engine.transfer import raising_memory_error, upload
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.runners.cpu_cache import pack_step
from serve_app.runners.hf.base import TransformersRunner
from serve_app.runners.paged import attention, checks
from serve_app.runners.paged.gpu_cache import GpuCache
from serve_app.runners.paged.gpu_steps import GpuSteps
from serve_app.runners.source import Source


class PagedRunner(TransformersRunner):
    name, shares_blocks = "paged", True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.gpu_steps: GpuSteps | None = None
        try:
            with torch.inference_mode(), raising_memory_error():
                self._switch_attention()
        except (SetupError, MemoryError):
            raise
        except Exception as error:  # whatever a model does with a batch that it was not built for
            raise UnsupportedError(f"it fails when packed: {first_line(error)}") from error

    def check_config(self) -> None:
        checks.check_config(self.config, self.max_context)

    @torch.inference_mode()
    @raising_memory_error()
    def forward(self, batch: Sequence[Chunk]) -> Any:
        lengths = [len(chunk.tokens) for chunk in batch]
        adapters = np.array([chunk.job.adapter for chunk in batch], object).repeat(lengths)
        self.adapters.rows = {
            name: self._indices(np.flatnonzero(adapters == name)) for name in set(adapters) if name
        }
        if self.gpu_steps:
            return self.gpu_steps.forward(batch)
        step = pack_step(batch, self._run_tokens)
        tokens = [token for chunk in batch for token in chunk.tokens]
        inputs = self._indices(tokens), self._indices(step.positions), self._indices(step.wanted)
        logits = self._run_model(*inputs, attention.Pass(self._backend, step))
        return np.ascontiguousarray(logits.float().cpu().numpy())

    def _run_model(
        self, tokens: Tensor, positions: Tensor, wanted: Tensor, call: attention.Pass
    ) -> Tensor:
        logits: Tensor = self.model(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=wanted,
            use_cache=False,
            tokenray_pass=call,
        ).logits[0]
        # Some models ignore `logits_to_keep`.
        return logits if len(logits) == len(wanted) else logits[wanted]

    def _switch_attention(self) -> None:
        probe = checks.Probe(self.model, self.source.card.vocabulary)
        self.model.set_attn_implementation(attention.IMPLEMENTATION)
        survey = checks.Survey()
        self._backend: attention.Backend = survey
        self._run_tokens = 1
        self.forward([checks.probe_chunk([0])])
        shape = survey.shape(self.config, self.max_context)
        if self.gpus:
            cache = GpuCache(shape, survey.devices, self.like.dtype)
            self.gpu_steps = GpuSteps(self._run_model, cache, self.gpus)
        else:
            self._backend = backend = attention.KernelBackend(self.source, shape)
            self._run_tokens, self.block_count = shape.run_tokens, backend.block_count
            if self.block_count < checks.PROBE_BLOCKS:
                raise SetupError("kv_cache_gb leaves room for only one block")
        exact = self.like.dtype == torch.float32 and not self.source.quantized
        compare = partial(probe.compare, self.forward, tolerance=1e-3 if exact else 3e-2)
        compare()
        if self.gpu_steps:
            self.gpu_steps.prepare(self.source, set(survey.windows), compare)
            self.block_count = self.gpu_steps.cache.block_count

    def _indices(self, values: Sequence[int] | NDArray[np.integer]) -> Tensor:
        return upload(values, np.int64, self.like.device)
