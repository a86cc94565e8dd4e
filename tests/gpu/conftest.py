import gc

import pytest
import torch

from serve_app.backends.torch import devices
from tests.gpu.hardware import HAS_CUDA, CpuAsGpus


@pytest.fixture
def use_gpus(monkeypatch):
    """Call it with the devices that the next engines are to open."""
    return lambda gpus: monkeypatch.setattr(devices, "open_devices", lambda config: gpus)


@pytest.fixture(autouse=True)
def _a_gpu(use_gpus):
    if not HAS_CUDA:
        use_gpus(CpuAsGpus())
    yield
    if HAS_CUDA:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)
