"""What a GPU's step costs the host, and how busy that leaves it: `python -m benchmarks.host_time`.

It needs no GPU. The time that CUDA's driver takes to launch a graph or a copy is not in it.
"""

import statistics
import time
from dataclasses import replace
from typing import Any

from benchmarks.engine_loads import CHAT, Streams
from benchmarks.idle_gpu import VOCABULARY, idle_engine
from serve_app.engine.core import Engine

_PENALTIES = replace(CHAT, repetition_penalty=1.05, frequency_penalty=0.5)
_CASES = [(128, 1024, CHAT), (256, 1024, CHAT), (128, 8192, _PENALTIES), (256, 8192, _PENALTIES)]
_STEP_S = 0.007
_STEPS = 400


def host_ms(engine: Engine) -> float:
    times = []
    for _ in range(_STEPS):
        start = time.thread_time()
        engine.step()
        times.append(time.thread_time() - start)
    return 1000 * statistics.median(times)


def busy_share(runner: Any, streams: Streams) -> float:
    runner.step_s = _STEP_S
    streams.run(10)
    steps = runner.steps
    start = runner.busy_until
    streams.run(_STEPS)
    runner.step_s = 0
    return float((runner.steps - steps) * _STEP_S / (runner.busy_until - start))


def main() -> None:
    engine = idle_engine(max_batch=256)
    for count, context, sampling in _CASES:
        with Streams(engine, count, context, None, sampling, VOCABULARY).under_way():
            penalties = "with" if sampling is _PENALTIES else "without"
            print(f"{count} streams of {context}, {penalties} penalties: {host_ms(engine):.2f} ms")
    for answer in (None, 200):
        with Streams(engine, 256, 200, answer, CHAT, VOCABULARY).under_way() as streams:
            arrivals = "with" if answer else "without"
            print(
                f"256 streams, {arrivals} arrivals: {busy_share(engine.runner, streams):.1%} busy"
            )


if __name__ == "__main__":
    main()
