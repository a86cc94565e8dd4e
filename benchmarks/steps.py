"""A step's time by part, and its share of the machine's limits: `python -m benchmarks.steps`."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.hardware import Limits, describe_limits, measure_limits
from benchmarks.isolation import in_new_process
from benchmarks.random_gptq import LLAMA_8B, write_random_gptq
from serve_app.assemble import load_engine
from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.engine.core import Engine
from serve_app.kernels.cpu.matrix import BITS
from serve_app.load import TEMPERATURE, TOP_P
from serve_app.types import Job, SamplingParams

_DECODE_STEPS = 30
_COLUMNS = "step|linear|attention|norms|sampling|scheduler|of bandwidth|of multiply-adds"


class Profile:
    """Times an engine's steps. It stands in for the runner's sampler, to time that too."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        runner: Any = engine.runner
        self._engine = engine
        self._limits = limits
        self._backend = runner.backend
        self._sampler = runner.sampler
        self._sampling_s = 0.0
        runner.sampler = self

    def sample(self, logits: Any, rows: Any) -> Any:
        start = time.perf_counter()
        samples = self._sampler.sample(logits, rows)
        self._sampling_s += time.perf_counter() - start
        return samples

    def step(self) -> np.ndarray[Any, Any]:
        """Seconds in the kernel's three kinds of work, in sampling, and in the rest."""
        before, self._sampling_s = self._backend.scratch.nanoseconds.copy(), 0
        start = time.perf_counter()
        self._engine.step()
        total = time.perf_counter() - start
        parts = [*(self._backend.scratch.nanoseconds - before) / 1e9, self._sampling_s]
        return np.array([*parts, total - sum(parts)])

    def show(self, name: str, seconds: np.ndarray[Any, Any], rows: int, logits: int) -> None:
        """The shares count the weights alone, against the time of the whole step."""
        weights, limits = self._backend.weights, self._limits
        layers, head = [matrix for own in weights.linears.values() for matrix in own], weights.head
        read = sum(matrix.nbytes for matrix in (*layers, head)) / limits.bytes_read
        products = (
            rows * sum(m.rows * m.columns for m in layers) + logits * head.rows * head.columns
        )
        peak = limits.byte_products if layers[0].number_type in BITS else limits.float_products
        shares = (f"{best / seconds.sum():.0%}" for best in (read, products / peak))
        print("", name, *(f"{1000 * part:.1f}" for part in seconds), *shares, "", sep="|")


def profile(config: ModelConfig, streams: list[int], prompt_tokens: int) -> None:
    spec = describe(config)
    engine, rng, limits = load_engine(spec), np.random.default_rng(), measure_limits()
    timer, sampling = (
        Profile(engine, limits),
        SamplingParams(None, 0, TEMPERATURE, 0, TOP_P, seed=0),
    )
    print(f"{describe_limits(limits)}. Times are in ms.\n\n|{_COLUMNS}|\n{'|---' * 8}|")
    for count in streams:
        prompts = rng.integers(spec.card.vocabulary, size=(count, prompt_tokens))
        sequences = [engine.add(Job(prompt, sampling)) for prompt in prompts.tolist()]
        prefill = np.zeros(5)
        while not all(sequence.num_generated_tokens for sequence in sequences):
            prefill += timer.step()
        made = sum(sequence.num_generated_tokens for sequence in sequences)
        timer.show(
            f"prefill of {count} × {prompt_tokens}", prefill, prompts.size + made - count, made
        )
        decode = np.median([timer.step() for _ in range(_DECODE_STEPS)], 0)
        timer.show(f"decode of {count}", decode, count, count)
        for sequence in sequences:
            engine.cancel(sequence)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-360M-Instruct",
        help="or random-8b: an 8B Llama's shape as 4-bit GPTQ, which takes 6 GB of disk and memory",
    )
    parser.add_argument("--quantize", default="int8", choices=["none", "int8", "int4"])
    parser.add_argument("--prompt-tokens", type=int, default=100)
    parser.add_argument("--streams", default="1,16")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.model == "random-8b":
            in_new_process(write_random_gptq, Path(scratch), LLAMA_8B)
            args.model, args.quantize = scratch, "none"
        settings = {"quantize": args.quantize, "runner": "fused", "speculate": False}
        config = ModelConfig(source=args.model, **settings)
        profile(config, [*map(int, args.streams.split(","))], args.prompt_tokens)


if __name__ == "__main__":
    main()
