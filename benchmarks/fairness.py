"""A key's first token while another saturates the model: `python -m benchmarks.fairness`."""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from benchmarks import targets
from serve_app.cli.client import Client
from serve_app.config import ModelConfig

_TOKEN_IDS = range(300, 20_000)
_COLUMNS = "|the other key sends|prompt tokens|alone ms|median ms|worst ms|limit ms|"


class Flood(NamedTuple):
    """Requests that are sent again as soon as they end."""

    name: str
    clients: int
    prompt_tokens: int
    n: int
    max_tokens: int


def _body(prompt_tokens: int, **more: int) -> dict[str, Any]:
    prompt = random.choices(_TOKEN_IDS, k=prompt_tokens)  # so that no prefix cache helps
    return {"prompt": prompt, "stream": True, "ignore_eos": True, **more}


def first_token_s(client: Client, prompt_tokens: int) -> float:
    start = time.perf_counter()
    list(client.events("/v1/completions", _body(prompt_tokens, max_tokens=1)))
    return time.perf_counter() - start


@contextmanager
def flooding(address: str, flood: Flood, slots: int) -> Iterator[None]:
    """Inside, the replica has all the jobs that it can take."""
    done = threading.Event()

    def send() -> None:
        client = Client(address, "flood")
        while not done.is_set():
            body = _body(flood.prompt_tokens, n=flood.n, max_tokens=flood.max_tokens)
            with closing(client.events("/v1/completions", body)) as events:
                any(done.is_set() for _ in events)

    with ThreadPoolExecutor(flood.clients) as pool:
        senders = [pool.submit(send) for _ in range(flood.clients)]
        try:
            while _jobs(address) < slots and not any(sender.done() for sender in senders):
                time.sleep(0.2)
            yield
        finally:
            done.set()
    for sender in senders:
        sender.result()


def _jobs(address: str) -> int:
    replicas = Client(address, "flood").get("/status", "models")["m"]["replicas"]
    return sum(replica["running"] + replica["waiting"] for replica in replicas)


def measure(address: str, slots: int, sizes: list[int], repeats: int) -> bool:
    """Whether every first token took at most twice its time alone, plus a second."""
    client = Client(address, "modest")
    first_token_s(client, 8)  # warm-up

    def times(size: int) -> list[float]:
        return [first_token_s(client, size) for _ in range(repeats)]

    alone = {size: statistics.median(times(size)) for size in sizes}
    floods = [
        Flood(f"n: {slots}, with 4,000 tokens each", 1, 16, slots, 4000),
        Flood(f"{2 * slots} prompts of 300 tokens at a time", 2 * slots, 300, 1, 32),
    ]
    print(f"{_COLUMNS}\n{'|---' * 6}|")
    holds = True
    for flood in floods:
        with flooding(address, flood, slots):
            for size in sizes:
                waits = times(size)
                limit = 2 * alone[size] + 1
                holds &= max(waits) <= limit
                figures = alone[size], statistics.median(waits), max(waits), limit
                print(f"|{flood.name}|{size}|{'|'.join(f'{1000 * s:.0f}' for s in figures)}|")
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-batch", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[32, 200, 1000])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    model = ModelConfig(source=args.model, name="m", quantize="int8", max_batch=args.max_batch)
    config = yaml.safe_load((Path(__file__).parents[1] / "serve_config.yaml").read_text())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "keys.txt").write_text("flood\nmodest\n")
        files = {"api_keys_file": f"{folder}/keys.txt", "state_file": f"{folder}/state.json"}
        config["applications"][0]["args"] |= files
        Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
        with targets.serving(model, config_file=f"{folder}/config.yaml") as server:
            holds = measure(server.address, args.max_batch, args.prompt_tokens, args.repeats)
    if not holds:
        sys.exit("A first token took longer than its limit.")


if __name__ == "__main__":
    main()
