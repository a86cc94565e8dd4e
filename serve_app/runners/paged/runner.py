"""The paged runner: a whole batch is one row of tokens for the transformers model."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from serve_app.engine.runner import Chunk
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.runners.cpu_cache import AttentionShape, pack_step
from serve_app.runners.hf.base import TransformersRunner
from serve_app.runners.paged import attention, checks
from serve_app.runners.source import Source


class PagedRunner(TransformersRunner):
    name, shares_blocks = "paged", True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        try:
            with torch.inference_mode():
                self._switch_attention()
        except SetupError:
            raise
        except Exception as error:  # whatever a model does with a batch that it was not built for
            raise UnsupportedError(f"it fails when packed: {first_line(error)}") from error

    def check_config(self) -> None:
        checks.check_config(self.config, self.max_context)

    @torch.inference_mode()
    def forward(self, batch: Sequence[Chunk]) -> NDArray[np.float32]:
        step = pack_step(batch, self._run_tokens)
        adapters = np.array([chunk.job.adapter for chunk in batch], object)[step.sequences]
        self.adapters.rows = {
            name: self._indices(np.flatnonzero(adapters == name)) for name in set(adapters) if name
        }
        output = self.model(
            input_ids=self._indices([token for chunk in batch for token in chunk.tokens])[None],
            position_ids=self._indices(step.positions)[None],
            logits_to_keep=self._indices(step.wanted),
            use_cache=False,
            tokenray_pass=attention.Pass(self._backend, batch, step),
        )
        logits = output.logits[0]
        if len(logits) != len(step.wanted):  # the model ignores `logits_to_keep`
            logits = logits[self._indices(step.wanted)]
        return np.ascontiguousarray(logits.float().cpu().numpy())

    def make_backend(
        self, shape: AttentionShape
    ) -> attention.KernelBackend | attention.TorchBackend:
        if self.device == "cpu":
            return attention.KernelBackend(self.source, shape)
        return attention.TorchBackend(self.source, shape, self.like, self.free_gpu_memory())

    def _switch_attention(self) -> None:
        probe = checks.Probe(self.model, self.source.card.vocabulary)
        self.model.set_attn_implementation(attention.IMPLEMENTATION)
        survey = checks.Survey()
        self._backend: attention.Backend = survey
        self._run_tokens = 1
        self.forward([checks.probe_chunk([0])])
        shape = survey.shape(self.config, self.max_context)
        self._backend = backend = self.make_backend(shape)
        self._run_tokens, self.block_count = shape.run_tokens, backend.block_count
        if self.block_count < checks.PROBE_BLOCKS:
            raise SetupError("kv_cache_gb leaves room for only one block")
        exact = self.like.dtype == torch.float32 and not self.source.quantized
        probe.compare(self.forward, tolerance=1e-3 if exact else 3e-2)

    def _indices(self, values: Sequence[int] | NDArray[np.integer]) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.device)
