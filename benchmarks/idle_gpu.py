"""The GPU path's engine, tables, graphs and sampler, on a device that computes nothing."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.random_models import gpu_engine, random_model, save_model
from serve_app.backends.context import LoadContext
from serve_app.backends.torch import devices
from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.executor import Executor
from serve_app.backends.torch.kernels import Kernels
from serve_app.backends.torch.sampler import TorchSampler
from serve_app.backends.torch.stages import Forward, Stage
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import NO_WINDOW, AttentionShape, CacheSpec
from serve_app.engine.core import Engine
from serve_app.engine.sampling import PendingSamples, SampleRows, Samples
from serve_app.planning.gpu_memory import GIB
from serve_app.runners.base import BaseRunner

VOCABULARY = 128256
_HEADS = AttentionShape(32, 8, 1)  # Llama 8B's, but narrow, since only their number costs the host
_CPU = torch.device("cpu")


class _IdleGpu(devices.Devices):
    """Its graphs run only until they have been checked."""

    has_triton = True

    def __init__(self) -> None:
        self.all = [_CPU]
        self.totals = [80 * GIB]
        self.share = 1
        self.is_idle = False

    def held(self) -> list[int]:
        return [0]

    def peak(self, work: Callable[[], object]) -> list[int]:
        return [0]

    def capture(self, work: Callable[[], object], device: torch.device) -> Callable[[], object]:
        return lambda: self.is_idle or work()


class _WaitingSampler(TorchSampler):
    """Its tokens are ready when the device has done all that was launched before them."""

    def __init__(self, gpu: devices.Devices, runner: "IdleGpuRunner") -> None:
        super().__init__(gpu)
        self._runner = runner
        self._choose = lambda logits, settings: torch.randint(VOCABULARY, (len(logits),)).int()

    def launch(self, logits: Tensor, rows: SampleRows) -> PendingSamples:
        pending = super().launch(logits, rows)
        done_at = self._runner.busy_until

        def wait() -> Samples:
            if (delay := done_at - time.perf_counter()) > 0:
                time.sleep(delay)
            return pending.wait()

        return PendingSamples(pending.on_device, wait)


class IdleGpuRunner(BaseRunner):
    """Each step keeps its device busy for `step_s`."""

    name = "idle"

    def __init__(self, context: LoadContext) -> None:
        super().__init__(context)
        self.can_overlap = True
        self.step_s = 0.0
        self.busy_until = 0.0
        self.steps = 0
        gpu = _IdleGpu()
        gpu.fast_paths.turn_on("attention")
        cache = TorchCache(CacheSpec.paged([(_HEADS, NO_WINDOW)]), [_CPU], torch.float16)
        layer = Stage(_CPU, lambda layouts, _: [layouts[_CPU].logit_rows[:, None].float()])
        head = Stage(_CPU, lambda _, values: [values[0].expand(-1, VOCABULARY)])
        self.executor = Executor(Forward([layer], head, Kernels(), []), cache, gpu, context)
        self.executor.prepare()
        gpu.is_idle = True
        self.sampler = _WaitingSampler(gpu, self)
        self.cache_spec = cache.spec
        self.block_count = cache.block_count

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Any:
        logits = self.executor.forward(batch)
        self.busy_until = max(self.busy_until, time.perf_counter()) + self.step_s
        self.steps += 1
        return logits


def idle_engine(max_batch: int) -> Engine:
    sizes = {"hidden_size": 8, "vocab_size": VOCABULARY, "max_position_embeddings": 16384}
    settings: dict[str, Any] = {"runner": f"{__name__}:IdleGpuRunner", "kv_cache_gb": 0.1}
    with tempfile.TemporaryDirectory() as folder:
        save_model(random_model("llama-tiny", torch.float16, "cpu", **sizes), Path(folder))
        with patch.object(devices, "open_devices", lambda config: _IdleGpu()):
            return gpu_engine(Path(folder), max_batch=max_batch, **settings)
