"""What a step launches, which does not depend on the model's width or on the device."""

import pytest
import torch

from benchmarks.engine_loads import Streams
from benchmarks.idle_gpu import idle_engine
from benchmarks.random_models import gpu_engine, random_model, save_model
from serve_app.backends.torch import product_checks
from serve_app.backends.torch.checks import probe_chunk
from serve_app.backends.torch.kernels import triton_kernels
from serve_app.engine.batch import Batch
from tests.gpu.hardware import DEVICE, CpuAsGpus
from tests.gpu.launches import counting_launches

products = pytest.importorskip("serve_app.kernels.cuda.products")


@pytest.mark.slow
@pytest.mark.parametrize("four_bits", [False, True], ids=["16 bits", "4 bits with act-order"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_layer_is_ten_launches(family, four_bits, tmp_path, use_gpus):
    def launches(layers):
        sizes = {"model_type": family, "num_hidden_layers": layers, "hidden_size": 256}
        sizes |= {"intermediate_size": 256, "head_dim": 64}  # so that all have several groups
        save_model(random_model("llama-tiny", torch.float16, "cpu", **sizes), tmp_path, four_bits)
        backend = gpu_engine(tmp_path, kv_cache_gb=0.01).runner.backend
        # As the checks would, which the interpreter takes long over.
        vars(backend.executor._forward.kernels).update(vars(triton_kernels()))
        for module in backend.weights.modules.modules():
            if isinstance(module, product_checks.QuantizedLinear):
                assert module.order is not None
                module.multiply = products.multiply
        with counting_launches() as names:
            backend.forward(Batch.pack([probe_chunk([5], start=3)]))
        return names

    use_gpus(CpuAsGpus(devices=[DEVICE], has_triton=False))
    launches(1)  # the very first product also makes its counters
    one, three = launches(1), launches(3)
    assert len(three) - len(one) == 2 * 10, three


def test_every_step_of_128_streams_with_arrivals_has_a_graph(monkeypatch):
    def note(batch):
        sizes.append(len(batch.tokens))
        return run(batch)

    monkeypatch.undo()  # so that the graphs have their real sizes
    engine = idle_engine(max_batch=128)
    sizes, run = [], engine.runner.executor.graphs.run
    monkeypatch.setattr(engine.runner.executor.graphs, "run", note)
    engine.runner.steps = 0
    with Streams(engine, 128, prompt=1024, answer=60).under_way() as streams:
        streams.run(100)
    assert len(sizes) == engine.runner.steps > 100
    assert max(sizes) == 2048
