"""Speed on one CUDA GPU, beside transformers, as JSON: `python -m benchmarks.gpu`.

It needs no Ray, no network and no downloads: the weights are random.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.engine_loads import CHAT, Streams
from benchmarks.random_models import SHAPES, gpu_engine, random_model, save_model
from serve_app.backends.torch.weights import buffer_bytes
from serve_app.engine.core import Engine


class Load(NamedTuple):
    streams: int
    context: int  # the tokens of each prompt
    answer: int | None = None  # if set, streams end near this length, and others arrive
    steps: int = 64


MODELS = ["llama-8b", "llama-8b:4bit", "llama-8b:fp8"]
LOADS = [
    Load(1, 1024),
    Load(16, 1024),
    Load(128, 1024),
    Load(128, 200, answer=200, steps=400),
    Load(1, 8000),
    Load(16, 8000),
]
_PROFILED_STEPS = 4
_LISTED_KERNELS = 12
_KERNEL_NAME_LENGTH = 60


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


def generate_speed(model: Any, load: Load, device: str) -> int | None:
    """Tokens a second after the prompts, in one batch. None if it runs out of memory."""
    ids = torch.randint(3, 300, (load.streams, load.context), device=device)
    sampling = {"do_sample": True, "temperature": CHAT.temperature, "top_p": CHAT.top_p, "top_k": 0}

    def generate(count: int) -> float:
        settings = sampling | {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        mask = torch.ones_like(ids)
        return seconds(lambda: model.generate(ids, attention_mask=mask, **settings), device)

    try:
        generate(2)
        return round(load.streams * load.steps / (generate(1 + load.steps) - generate(1)))
    except torch.OutOfMemoryError:
        return None


def kernel_times(streams: Streams, device: str) -> dict[str, int]:
    """Microseconds a step, of the kernels that take the longest."""
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        seconds(lambda: streams.run(_PROFILED_STEPS), device)
    times = Counter[str]()
    for event in profiler.key_averages():
        total = event.self_device_time_total if device == "cuda" else event.self_cpu_time_total
        times[event.key[:_KERNEL_NAME_LENGTH]] += round(total / _PROFILED_STEPS)
    return dict(times.most_common(_LISTED_KERNELS))


def measure(engine: Engine, load: Load, device: str, bandwidth: float) -> dict[str, Any]:
    with Streams(engine, load.streams, load.context, load.answer).under_way() as streams:
        streams.run(load.answer or 2)  # until arrivals are spread out
        before = streams.tokens
        elapsed = seconds(lambda: streams.run(load.steps), device)
        speed = (streams.tokens - before) / elapsed
        kernels = kernel_times(streams, device)
    read = _bytes_read(engine.runner, load.streams * load.context)
    return load._asdict() | {
        "tokens_per_s": round(speed),
        "share_of_bandwidth": round(read * load.steps / elapsed / bandwidth, 3),
        "kernel_us": kernels,
    }


def _bytes_read(runner: Any, cached_tokens: int) -> float:
    """A step reads every layer, the head and the streams' caches, but little of the embedding."""
    weights = runner.backend.weights
    cache = runner.backend.executor.cache
    matrices = sum(map(buffer_bytes, [*weights.linears.values(), weights.head]))
    return float(matrices + cached_tokens * cache.block_bytes.total() / cache.spec.block_size)


def report(
    models: Sequence[str], loads: Sequence[Load], device: str, bandwidth: float, deadline: float
) -> Iterator[dict[str, Any]]:
    """A record for each model, and for each load. `generate` always runs on 16-bit weights."""
    modern = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if modern else torch.float16
    baselines: dict[str, dict[Load, int | None]] = {}
    for name in models:
        if time.monotonic() > deadline:
            yield {"model": name, "skipped": "the time is up"}
            continue
        shape, _, variant = name.partition(":")
        with tempfile.TemporaryDirectory() as folder:
            model = random_model(shape, dtype, device)
            if shape not in baselines:
                steady = [load for load in loads if not load.answer]
                baselines[shape] = {load: generate_speed(model, load, device) for load in steady}
            save_model(model, Path(folder), four_bits=variant == "4bit")
            del model
            _free_memory()
            began = time.monotonic()
            engine = gpu_engine(
                Path(folder),
                max_batch=max(load.streams for load in loads),
                quantize="fp8" if variant == "fp8" else "none",
                speculate=False,
            )
        load_s = round(time.monotonic() - began)
        yield {"model": name, "load_s": load_s, "fast_paths": engine.runner.fast_paths}
        for load in loads:
            baseline = {"generate_tokens_per_s": baselines[shape].get(load)}
            yield {"model": name} | measure(engine, load, device, bandwidth) | baseline
        del engine
        _free_memory()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [shape + variant for shape in SHAPES for variant in ("", ":4bit", ":fp8")]
    parser.add_argument("--models", nargs="+", default=MODELS, choices=names)
    parser.add_argument("--minutes", type=float, default=6, help="after which no model is begun")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU here")
    deadline = time.monotonic() + 60 * arguments.minutes
    bandwidth = copy_bandwidth("cuda")
    card = {"gpu": torch.cuda.get_device_name(), "copy_gb_per_s": round(bandwidth / 1e9)}
    print(json.dumps(card | {"torch": torch.__version__}), flush=True)
    for record in report(arguments.models, LOADS, "cuda", bandwidth, deadline):
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
