"""The host's peak memory while weights go to a GPU: `python -m benchmarks.gpu_loading`.

It needs no GPU. Its weights go to torch's meta device, which keeps shapes and no values.
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.isolation import in_new_process
from benchmarks.random_gptq import LLAMA_8B, write_random_gptq
from benchmarks.random_models import random_model, save_model
from serve_app.assemble import open_model
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.ranks import Ranks
from serve_app.backends.torch.shard_reading import open_shard, shard_context
from serve_app.backends.torch.weights import TorchWeights, buffer_bytes
from serve_app.description import describe_model
from serve_app.engine.config import EngineConfig
from serve_app.models.graph import Graph
from serve_app.models.registry import family_for

_VOCABULARY = 32000
_CASES: dict[str, tuple[str, dict[str, Any]]] = {  # each one's checkpoint and settings
    "GPTQ with act-order": ("gptq", {}),
    "GPTQ, one of 2 ranks": ("gptq", {"tensor_parallel": True, "gpu_share": 2}),
    "float16 as bfloat16": ("floats", {"dtype": "bfloat16"}),
    "float16 as int4": ("floats", {"quantize": "int4"}),
    "float16, one of 2 ranks": ("floats", {"tensor_parallel": True, "gpu_share": 2}),
}


class MetaGpu(Devices):
    """A GPU with room for anything."""

    has_bfloat16 = True
    has_triton = False

    def __init__(self, ranks: int) -> None:
        self.all = [torch.device("meta")]
        self.totals = [sys.maxsize]
        self.share = 1
        self.ranks = Ranks(0, ranks)


def write_checkpoints(folder: Path, layers: int) -> None:
    """Of Llama 8B's widths."""
    (folder / "gptq").mkdir()
    sizes = {"num_hidden_layers": layers, "vocab_size": _VOCABULARY}
    write_random_gptq(folder / "gptq", LLAMA_8B | sizes)
    model = random_model("llama-8b", torch.float16, "meta", **sizes).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.fill_(0.01)
    save_model(model, folder / "floats")


def peak_and_loaded(folder: Path, settings: dict[str, Any]) -> tuple[int, int]:
    """The bytes that the load adds to the process at its peak, and those that reach the device."""
    description = describe_model(EngineConfig(str(folder), device="cuda", **settings))
    context = open_model(description)
    devices = MetaGpu(context.config.rank_count)
    graph = Graph(family_for(description.config_json))
    before = psutil.Process().memory_info().rss
    if context.config.tensor_parallel:
        shard = open_shard(graph, context, rank=0)
        graph, context = shard.graph, shard_context(context, shard)
    weights = TorchWeights(graph, context, devices, devices.compute_type(context.config, "float16"))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return peak - before, buffer_bytes(weights.modules)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_loading", description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 8])
    layer_counts = parser.parse_args().layers
    print("|weights|layers|host's peak MB|on the device MB|ratio|\n|---|---|---|---|---|")
    for layers in layer_counts:
        with tempfile.TemporaryDirectory() as scratch:
            in_new_process(write_checkpoints, Path(scratch), layers)
            for name, (stored, settings) in _CASES.items():
                peak, loaded = in_new_process(peak_and_loaded, Path(scratch, stored), settings)
                print(f"|{name}|{layers}|{peak / 1e6:.0f}|{loaded / 1e6:.0f}|{peak / loaded:.2f}|")


if __name__ == "__main__":
    main()
