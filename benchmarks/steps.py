"""Where a step of the fused runner spends its time: `python -m benchmarks.steps`."""

import argparse
import time
from typing import Any

import numpy as np

from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.engine.core import Engine
from serve_app.load import TEMPERATURE, TOP_P
from serve_app.runners.loading import load_engine
from serve_app.types import Job, SamplingParams

_DECODE_STEPS = 30


def timed_step(engine: Engine) -> list[float]:
    """Milliseconds in the decoder kernel's three parts, and outside it."""
    runner: Any = engine.runner
    before, start = runner.nanoseconds.copy(), time.perf_counter()
    engine.step()
    total, parts = 1000 * (time.perf_counter() - start), (runner.nanoseconds - before) / 1e6
    return [*parts, total - parts.sum()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", default="int8", choices=["none", "int8", "int4"])
    parser.add_argument("--prompt-tokens", type=int, default=100)
    args = parser.parse_args()
    spec = describe(ModelConfig(source=args.model, quantize=args.quantize, runner="fused"))
    engine, rng = load_engine(spec), np.random.default_rng()
    sampling = SamplingParams(temperature=TEMPERATURE, top_p=TOP_P, seed=0)
    print("|median ms a step|linear|attention|norms and the rest|Python and sampling|")
    print("|---" * 5 + "|")
    for streams in (1, 16):
        prompts = rng.integers(spec.card.vocabulary, size=(streams, args.prompt_tokens))
        sequences = [engine.add(Job(prompt, sampling)) for prompt in prompts.tolist()]
        prefill = []
        while not sequences[-1].generated:
            prefill.append(timed_step(engine))
        decode = [timed_step(engine) for _ in range(_DECODE_STEPS)]
        for name, steps in (("prefill", prefill), ("decode", decode)):
            cells = "|".join(f"{part:.1f}" for part in np.median(steps, 0))
            print(f"|{name} of {streams}|{cells}|")
        for sequence in sequences:
            engine.cancel(sequence)


if __name__ == "__main__":
    main()
