import gc

import ml_dtypes
import numpy as np
import pytest
import torch

from serve_app.backends.torch import devices, graphs, work_list
from tests.gpu.hardware import HAS_CUDA, CpuAsGpus


@pytest.fixture
def use_gpus(monkeypatch):
    """Call it with the devices that the next engines are to open."""
    return lambda gpus: monkeypatch.setattr(devices, "open_devices", lambda config: gpus)


@pytest.fixture(autouse=True)
def _a_gpu(use_gpus, monkeypatch):
    if not HAS_CUDA:
        use_gpus(CpuAsGpus())
        # The interpreter runs programs one by one.
        monkeypatch.setattr(graphs, "_SIZES", (4, 48))
        monkeypatch.setattr(work_list, "_ENOUGH_PROGRAMS", 4)
    yield
    if HAS_CUDA:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture(autouse=True)
def _fp8_as_hardware_rounds_it(monkeypatch):
    """Triton's interpreter loses the carry when a mantissa rounds up, which halves some numbers."""
    if HAS_CUDA:
        return
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    convert = interpreter._convert_float

    def round_to_nearest(values, source, target, mode):
        if target.is_fp8e4nv():
            return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return convert(values, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", round_to_nearest)
