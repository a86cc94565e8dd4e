"""The paged runner: a whole batch is one row of tokens for the transformers model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.cache import CpuCache
from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.checks import PROBE_BLOCKS
from serve_app.backends.torch.executor import Executor
from serve_app.backends.torch.kernels import Kernels
from serve_app.backends.torch.stages import Forward, Layouts, Stage, no_head
from serve_app.backends.torch.transfer import raising_memory_error, upload, upload_adapter_rows
from serve_app.engine.batch import Batch
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.runners.hf import probe
from serve_app.runners.hf.attention import (
    IMPLEMENTATION,
    BatchAttention,
    ForwardContext,
    KernelAttention,
    TorchAttention,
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
        self.adapters.rows = upload_adapter_rows(batch, self.devices.all[0])
        if self.executor:
            return self.executor.forward(batch)
        cpu = torch.device("cpu")
        logits = self._run_model(
            upload(batch.tokens, np.int64, cpu),
            upload(batch.positions, np.int64, cpu),
            upload(batch.logit_rows, np.int64, cpu),
            KernelAttention(self._cpu_cache, batch, self.context.team),
        )
        return np.ascontiguousarray(logits.float().numpy())

    def _run_on_gpus(
        self, cache: TorchCache, kernels: Kernels, layouts: Layouts, _: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        layout = layouts[self.devices.all[0]]
        indices = layout.tokens.long(), layout.positions.long(), layout.logit_rows.long()
        return [self._run_model(*indices, TorchAttention(cache, kernels, layouts))]

    def _run_model(
        self, tokens: Tensor, positions: Tensor, logit_rows: Tensor, attention: BatchAttention
    ) -> Tensor:
        logits: Tensor = self.model(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=logit_rows,
            use_cache=False,
            tokenray_forward=ForwardContext(attention),
        ).logits[0]
        # Some models ignore `logits_to_keep`.
        return logits if len(logits) == len(logit_rows) else logits[logit_rows]

    def _make_executor(self, layer_devices: Sequence[torch.device]) -> Executor:
        cache = TorchCache(self.cache_spec, layer_devices, self.dtype)
        kernels = Kernels()
        home = self.devices.all[0]
        layers = [Stage(home, partial(self._run_on_gpus, cache, kernels))]
        forward = Forward(layers, no_head(home), kernels, ["attention", "rotary"], is_native=False)
        return Executor(forward, cache, self.devices, self.context)

    def _switch_attention(self) -> None:
        recording = probe.PlainPass(self.model, self.context.card.vocabulary)
        self.model.set_attn_implementation(IMPLEMENTATION)
        survey = probe.AttentionSurvey()
        zero = torch.zeros(1, dtype=torch.int64, device=self.devices.all[0])
        self._run_model(zero, zero, zero, survey)
        self.cache_spec = survey.cache_spec(self.config, self.max_context)
        if self.device == "cpu":
            self._cpu_cache = CpuCache(self.cache_spec, self.context)
            self.cache_spec = self._cpu_cache.spec
            self.block_count = self._cpu_cache.block_count
            if self.block_count < PROBE_BLOCKS:
                raise SetupError("kv_cache_gb leaves room for only one block")
        else:
            self.executor = self._make_executor(survey.devices)
        recording.compare(self.forward, tolerance=1e-3 if self.is_exact else 3e-2)
        if self.executor:
            self.executor.prepare()
            self.cache_spec = self.executor.cache.spec
            self.block_count = self.executor.cache.block_count
            self.can_overlap = True
