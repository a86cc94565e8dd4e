"""Decode speed on one CUDA GPU, beside transformers: `python -m benchmarks.gpu`.

It needs no Ray, no network and no downloads: the weights are random.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.random_models import SHAPES, gpu_engine, random_model, save_model
from serve_app.engine.core import Engine
from serve_app.runners.hf.placement import find_layers, weight_bytes
from serve_app.types import Job, SamplingParams

MODELS = ["llama-8b", "llama-8b:4bit", "bigcode-15b:4bit"]
STREAMS = [1, 16, 128]
PROMPT, STEPS = 32, 64
_THREAD_TOKENS = 256  # over all threads, which take turns and so are slow
_COLUMNS = (
    "Model", "Streams", "Tokens/s", "Share of bandwidth", "`generate`, batched",
    "`generate`, in threads", "Fast paths",
)  # fmt: skip


def seconds(work: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def copy_bandwidth(device: str, size: int = 1 << 30) -> float:
    """Bytes a second, read and written."""
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    return 2 * size / min(seconds(lambda: target.copy_(source), device) for _ in range(10))


def engine_speed(engine: Engine, streams: int, steps: int, device: str) -> float:
    """Tokens a second, once every prompt has been read."""
    prompts = np.random.default_rng(streams).integers(3, 300, (streams, PROMPT)).tolist()
    sequences = [engine.add(Job(prompt, SamplingParams(temperature=0))) for prompt in prompts]
    while not all(
        sequence.num_generated_tokens or sequence.progress.is_last for sequence in sequences
    ):
        engine.step()
    before = sum(sequence.num_generated_tokens for sequence in sequences)

    def decode() -> None:
        for _ in range(steps):
            engine.step()

    elapsed = seconds(decode, device)
    for sequence in sequences:
        engine.cancel(sequence)
        if sequence.progress.error:
            raise sequence.progress.error
    return (sum(sequence.num_generated_tokens for sequence in sequences) - before) / elapsed


def generate_speeds(model: Any, streams: int, steps: int, device: str) -> tuple[float, float]:
    """As one batch, and as a thread for each stream. Both include the short prompts."""

    def generate(count: int, rows: int = 1) -> None:
        ids = torch.randint(3, 300, (rows, PROMPT), device=device)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        )

    generate(2, streams)
    batched = streams * steps / seconds(lambda: generate(steps, streams), device)
    each = min(steps, max(4, _THREAD_TOKENS // streams))
    with ThreadPoolExecutor(streams) as pool:
        elapsed = seconds(lambda: list(pool.map(generate, [each] * streams)), device)
    return batched, streams * each / elapsed


def fast_paths(runner: Any) -> list[str]:
    """Those that passed their checks at load."""
    is_native = hasattr(runner, "backend")
    executor = runner.backend.executor if is_native else runner.executor
    model = runner.backend.weights.modules if is_native else runner.model
    products = [module.multiply for module in model.modules() if hasattr(module, "multiply")]
    used = {
        "attention": executor.cache.kernels.__name__.endswith("cuda"),
        "gptq": any("cuda" in product.__module__ for product in products),
        "graphs": executor.graphs is not None,
    }
    return [name for name, on in used.items() if on]


def bytes_read(runner: Any) -> int:
    """A step reads every layer and the head, but only a few rows of the embedding."""
    if hasattr(runner, "backend"):
        weights = runner.backend.weights
        return weight_bytes([*weights.linears.values(), weights.head])
    return weight_bytes([*find_layers(runner.model)[0], runner.model.get_output_embeddings()])


def report(models: list[str], streams: list[int], steps: int, device: str, rate: float) -> None:
    """`rate` is the memory's bandwidth. `generate` always runs on 16-bit weights."""
    modern = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if modern else torch.float16
    row = partial(print, "", sep=" | ", end=" |\n", flush=True)
    row(*_COLUMNS)
    row(*["---"] * len(_COLUMNS))
    baselines: dict[str, list[tuple[float, float]]] = {}
    for name in models:
        shape, _, bits = name.partition(":")
        with tempfile.TemporaryDirectory() as folder:
            model = random_model(shape, dtype, device)
            if shape not in baselines:
                baselines[shape] = [generate_speeds(model, n, steps, device) for n in streams]
            save_model(model, Path(folder), four_bits=bool(bits))
            del model
            _free_memory()
            engine = gpu_engine(Path(folder), max_batch=max(streams))
        runner: Any = engine.runner
        read = bytes_read(runner)
        for count, baseline in zip(streams, baselines[shape], strict=True):
            speed = engine_speed(engine, count, steps, device)
            figures = f"{speed:.0f}", f"{speed / count * read / rate:.0%}"
            row(name, count, *figures, *map(round, baseline), ", ".join(fast_paths(runner)))
        del engine, runner
        _free_memory()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [shape + bits for shape in SHAPES for bits in ("", ":4bit")]
    parser.add_argument("--models", nargs="+", default=MODELS, choices=names)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "torch finds no CUDA GPU here\n")
    rate = copy_bandwidth("cuda")
    print(f"{torch.cuda.get_device_name()}: a copy moves {rate / 1e9:.0f} GB/s\n")
    report(arguments.models, STREAMS, STEPS, "cuda", rate)


if __name__ == "__main__":
    main()
