import gc
from dataclasses import replace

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


@pytest.fixture(autouse=True)
def _a_quicker_interpreter(monkeypatch):
    """Triton's interpreter spends half of its time on work that changes no result."""
    if HAS_CUDA:
        return
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    # It computes whether each integer overflows, but looks at the answer only when debugging.
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)

    # It patches `triton.language` at each call within a kernel, though once a module would do.
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_anew(*arguments, **keywords):
        scopes.clear()  # the last launch took its patches back
        return launch(*arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_anew)
