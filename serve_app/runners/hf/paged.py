"""The paged runner: a whole batch is one row of tokens for the transformers model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.cache import CpuCache
from serve_app.backends.torch.cache import PagedAttention, TorchCache
from serve_app.backends.torch.checks import PROBE_BLOCKS
from serve_app.backends.torch.executor import Executor
from serve_app.backends.torch.transfer import raising_memory_error, upload, upload_adapter_rows
from serve_app.engine.batch import Batch
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.runners.hf import probe
from serve_app.runners.hf.attention import (
    IMPLEMENTATION,
    BatchAttention,
    ForwardContext,
    KernelAttention,
)
from serve_app.runners.hf.base import TransformersRunner


class PagedRunner(TransformersRunner):
    """Any transformers decoder that can be packed, with our paged attention in place of its own."""

    name = "paged"

    def __init__(self, context: LoadContext) -> None:
        super().__init__(context)
        self.executor: Executor | None = None  # on a GPU
        try:
            with torch.inference_mode(), raising_memory_error():
                self._switch_attention()
        except (SetupError, MemoryError):
            raise
        except Exception as error:  # whatever a model does with a batch that it was not built for
            raise UnsupportedError(f"it fails when packed: {first_line(error)}") from error

    def check_config(self) -> None:
        probe.check_config(self.config, self.max_context)

    @torch.inference_mode()
    @raising_memory_error()
    def forward(self, batch: Batch) -> Any:
        if self.executor:
            return self.executor.forward(batch)
        cpu = torch.device("cpu")
        logits = self._run_model(
            upload(batch.tokens, np.int64, cpu),
            upload(batch.positions, np.int64, cpu),
            upload(batch.logit_rows, np.int64, cpu),
            KernelAttention(self._cpu_cache, batch, self.context.team),
            upload_adapter_rows(batch, cpu),
        )
        return np.ascontiguousarray(logits.float().numpy())

    def _run_on_gpus(
        self,
        tokens: Tensor,
        logit_rows: Tensor,
        paged: PagedAttention,
        adapter_rows: Mapping[int, Tensor],
    ) -> Tensor:
        positions = paged.layout.positions.long()
        return self._run_model(tokens, positions, logit_rows, paged, adapter_rows)

    def _run_model(
        self,
        tokens: Tensor,
        positions: Tensor,
        logit_rows: Tensor,
        attention: BatchAttention,
        adapter_rows: Mapping[int, Tensor],
    ) -> Tensor:
        self.adapters.rows = adapter_rows
        logits: Tensor = self.model(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=logit_rows,
            use_cache=False,
            tokenray_forward=ForwardContext(attention),
        ).logits[0]
        # Some models ignore `logits_to_keep`.
        return logits if len(logits) == len(logit_rows) else logits[logit_rows]

    def _switch_attention(self) -> None:
        recording = probe.PlainPass(self.model, self.context.card.vocabulary)
        self.model.set_attn_implementation(IMPLEMENTATION)
        survey = probe.AttentionSurvey()
        zero = torch.zeros(1, dtype=torch.int64, device=self.devices.all[0])
        self._run_model(zero, zero, zero, survey, {})
        self.cache_spec = survey.cache_spec(self.config, self.max_context)
        if self.device == "cpu":
            self._cpu_cache = CpuCache(self.cache_spec, self.context)
            self.cache_spec = self._cpu_cache.spec
            self.block_count = self._cpu_cache.block_count
            if self.block_count < PROBE_BLOCKS:
                raise SetupError("kv_cache_gb leaves room for only one block")
        else:
            cache = TorchCache(self.cache_spec, survey.devices, self.dtype)
            self.executor = Executor(self._run_on_gpus, cache, self.devices)
        recording.compare(self.forward, tolerance=1e-3 if self.is_exact else 3e-2)
        if self.executor:
            self.executor.prepare(self.context)
            self.cache_spec = self.executor.cache.spec
            self.block_count = self.executor.cache.block_count
