"""Cold starts, scaling up, and prefix routing: `python -m benchmarks.scaling`."""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import targets
from benchmarks.charts import draw_scaling
from serve_app.cli.bench import measure_server
from serve_app.cli.client import Client
from serve_app.config import ModelConfig
from serve_app.load import Workload

_ELASTIC = {"min_replicas": 0, "max_replicas": 2, "downscale_delay_s": 4}
_LOAD_ALONE = """
import sys
from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.assemble import load_engine
load_engine(describe(ModelConfig.model_validate_json(sys.argv[1])))
"""
_TOPICS = ["tides", "bread", "bees", "glass", "maps", "clocks", "salt", "owls"]


class Sample(NamedTuple):
    """A model's jobs and replicas at one moment."""

    seconds: float
    queued: int
    running: int
    wanted: int
    ready: int


class Fleet:
    """One model's replicas, as a client can load and watch them."""

    def __init__(self, client: Client, model: str) -> None:
        self.client = client
        self.model = model
        self._began = time.perf_counter()

    def sample(self) -> Sample:
        status = self.client.get("/status", "models")[self.model]
        replicas = status["replicas"]
        seconds = time.perf_counter() - self._began
        running = sum(replica["running"] + replica["waiting"] for replica in replicas)
        return Sample(seconds, status["queued"], running, status["replicas_wanted"], len(replicas))

    def follow(self, until: Callable[[Sample], bool]) -> list[Sample]:
        samples = [self.sample()]
        while not until(samples[-1]):
            time.sleep(0.25)
            samples.append(self.sample())
        return samples

    def speed(self, streams: int, rounds: int) -> float:
        workload = Workload((streams,), rounds=rounds)
        return asyncio.run(measure_server(self.client, self.model, workload))[0].tokens_per_s

    def prefix_hit_rate(self) -> float:
        def chat(topic: str) -> list[Any]:
            messages, usages = [], []
            for turn in range(5):
                time.sleep(random.random() / 2)  # or the order of arrival would sort them
                messages.append({"role": "user", "content": f"{topic}: tell me fact {turn + 1}."})
                body = {"model": self.model, "messages": messages, "max_tokens": 48, "stream": True}
                body |= {"temperature": 0}
                chunks = list(Client(self.client.url, None).events("/v1/chat/completions", body))
                text = "".join(c["choices"][0]["delta"].get("content", "") for c in chunks)
                messages.append({"role": "assistant", "content": text})
                usages.append(chunks[-1]["usage"])
            return usages

        with ThreadPoolExecutor(len(_TOPICS)) as pool:
            usages = [usage for turns in pool.map(chat, _TOPICS) for usage in turns]
        cached: int = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        return cached / int(sum(usage["prompt_tokens"] for usage in usages))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def from_zero(model: ModelConfig, chart: Path | None) -> None:
    alone = [sys.executable, "-c", _LOAD_ALONE, model.model_dump_json(exclude_unset=True)]
    with targets.serving(model.model_copy(update={"autoscaling": _ELASTIC})) as server:
        fleet = Fleet(Client(server.address, None), model.name)
        body = {"prompt": "Once", "max_tokens": 1, "stream": True}
        bare, cold = [], []
        for _ in range(3):
            bare.append(_seconds(lambda: subprocess.run(alone, check=True)))
            cold.append(_seconds(lambda: list(fleet.client.events("/v1/completions", body))))
            fleet.follow(lambda now: not now.wanted)
            time.sleep(3)  # for the replica's process to end
        print(f"From zero to a first token: {statistics.median(cold):.1f} s")
        print(f"A bare process imports and loads the model: {statistics.median(bare):.1f} s")
        samples = [fleet.sample()]
        with ThreadPoolExecutor(1) as pool:
            for _ in range(2):
                burst = pool.submit(fleet.speed, 24, 3)
                during = fleet.follow(lambda now, done=burst.done: done())  # type: ignore[misc]
                backlog = next(now.seconds for now in during if now.queued > 1)
                asked = next(now.seconds for now in during if now.wanted == 2)
                print(f"From a backlog to asking for a second replica: {asked - backlog:.1f} s")
                burst.result()
                samples += during + fleet.follow(lambda now: not now.wanted)
                time.sleep(3)
                samples.append(fleet.sample())
    if chart:
        draw_scaling([(now.seconds - samples[0].seconds, *now[1:]) for now in samples], chart)


def one_against_two(model: ModelConfig) -> None:
    models = [
        model.model_copy(update={"name": name, "autoscaling": {"min_replicas": count}})
        for name, count in (("one", 1), ("two", 2))
    ]
    with targets.serving(*models) as server:
        fleets = [Fleet(Client(server.address, None), each.name) for each in models]
        one, two = (fleet.prefix_hit_rate() for fleet in fleets)
        print(f"Prefix hits: {one:.1%} with one replica, {two:.1%} with two; {two / one:.2f}×")
        rounds = [[fleet.speed(16, 2) for fleet in fleets] for _ in range(2)]
        one, two = map(statistics.mean, zip(*rounds, strict=True))
        print(f"Tokens/s: {one:.0f} with one replica, {two:.0f} with two; {two / one:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chart", type=Path, help="where to draw queue length and replicas")
    args = parser.parse_args()
    model = ModelConfig(source=args.model, quantize="int8", threads=1, max_batch=8)
    from_zero(model, args.chart)
    one_against_two(model)


if __name__ == "__main__":
    main()
