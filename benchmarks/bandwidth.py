"""How fast families and formats read their weights, beside a baseline, when one stream decodes.

`python -m benchmarks.bandwidth families`, or `python -m benchmarks.bandwidth formats FOLDER`.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import random_gptq as shapes
from benchmarks.hardware import describe_limits, measure_limits
from benchmarks.isolation import in_new_process
from serve_app.assemble import load_engine
from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.types import Job, SamplingParams

_FAMILIES = {  # the largest have fewer layers, to fit in 16 GB beside the first
    "Llama-3.1-8B, 16 layers": shapes.LLAMA_8B | {"num_hidden_layers": 16},
    "Gemma-3-4B": shapes.GEMMA_3_4B,
    "Phi-3-mini": shapes.PHI_3_MINI,
    "WizardCoder-15B, 10 layers": shapes.WIZARDCODER_15B | {"n_layer": 10},
    "Qwen3-30B-A3B, 12 layers": shapes.QWEN3_30B_A3B | {"num_hidden_layers": 12},
}
_RUNS, _STEPS = 3, 24


class Decoder:
    """A bare engine with one endless stream."""

    def __init__(self, name: str, source: object, quantize: Any = "none") -> None:
        self.name = name
        config = ModelConfig(source=str(source), quantize=quantize, runner="fused", speculate=False)
        self._engine = load_engine(describe(config))
        self._engine.add(Job(list(range(100, 116)), SamplingParams(None, temperature=0.8, seed=0)))
        self._engine.step()
        runner: Any = self._engine.runner
        weights = runner.backend.weights
        read = [weights.head, *(matrix for own in weights.linears.values() for matrix in own)]
        for op, experts in weights.experts.items():
            read += experts[0] * op.top_k
        self.bytes_read = sum(matrix.nbytes for matrix in read)

    def step_seconds(self) -> float:
        start = time.perf_counter()
        self._engine.step()
        return time.perf_counter() - start


def compare(ours: Decoder, baseline: Decoder) -> None:
    """They take turns step by step, so that the machine's drift meets both."""
    runs = []
    for _ in range(_RUNS):
        steps = [(ours.step_seconds(), baseline.step_seconds()) for _ in range(_STEPS)]
        own_s, other_s = map(statistics.median, zip(*steps, strict=True))
        runs.append((ours.bytes_read / own_s / 1e9, baseline.bytes_read / other_s / 1e9))
    own_rates, other_rates = (
        ", ".join(f"{rate:.1f}" for rate in rates) for rates in zip(*runs, strict=True)
    )
    ratios = ", ".join(f"{own / other:.2f}" for own, other in runs)
    size = f"{ours.bytes_read / 1e6:,.0f}"
    print("", ours.name, size, own_rates, baseline.name, other_rates, ratios, "", sep="|")


def _random(name: str) -> Decoder:
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(shapes.write_random_gptq, Path(folder), _FAMILIES[name])
        return Decoder(name, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["families", "formats"])
    parser.add_argument("ggufs", nargs="?", type=Path, help="with Q4_K_M.gguf and Q8_0.gguf")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    print(describe_limits(measure_limits()))
    print("\n|Weights|MB a token|GB/s|Against|Its GB/s|Ratio|\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as caches:
        os.environ["XDG_CACHE_HOME"] = caches  # or the packed copies would stay on disk
        if args.what == "families":
            first, *others = _FAMILIES
            llama = _random(first)
            for name in others:
                compare(_random(name), llama)
        else:
            for name, quantize in {"Q4_K_M": "int4", "Q8_0": "int8"}.items():
                baseline = Decoder(quantize, args.model, quantize)
                compare(Decoder(name, args.ggufs / f"{name}.gguf"), baseline)


if __name__ == "__main__":
    main()
