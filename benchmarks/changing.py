"""What changing one model costs the users of another: `python -m benchmarks.changing`."""

import argparse
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks import targets
from serve_app.cli.client import Client
from serve_app.config import ModelConfig
from serve_app.weights.files import ModelFiles

_QUIET_S = 10.0
_AFTER_S = 4.0  # a replaced model's replica stops a moment after the change
_PROBE_PERIOD_S = 0.1
_COLUMNS = "|while|seconds|longest wait for a first token ms|for a later one ms|for /health ms|"


class Wait(NamedTuple):
    kind: str
    start: float
    end: float


class Users:
    """One who streams answer after answer, and one who probes /health. A failure raises."""

    def __init__(self, address: str) -> None:
        self.waits: list[Wait] = []
        self.done = threading.Event()
        self._address = address

    def stream(self) -> None:
        client = Client(self._address, None)
        for number in itertools.takewhile(lambda _: not self.done.is_set(), itertools.count()):
            body = {"model": "steady", "prompt": f"{number}. Once", "max_tokens": 48}
            kind = "first"
            start = time.perf_counter()
            for _ in client.events("/v1/completions", body | {"stream": True, "ignore_eos": True}):
                self.waits.append(Wait(kind, start, time.perf_counter()))
                kind = "later"
                start = time.perf_counter()

    def probe(self) -> None:
        client = Client(self._address, None)
        while not self.done.wait(_PROBE_PERIOD_S):
            start = time.perf_counter()
            client.get("/health", "status")
            self.waits.append(Wait("health", start, time.perf_counter()))

    def longest_ms(self, kind: str, start: float, end: float) -> float:
        during = [w for w in self.waits if w.kind == kind and w.end > start and w.start < end]
        return 1000 * max(wait.end - wait.start for wait in during)


def measure(address: str, source: str) -> None:
    admin = Client(address, None)

    def put(**settings: object) -> None:
        entry = {"source": source, "threads": 1, **settings}
        list(admin.events("/admin/models/other", entry, "PUT"))

    steps: dict[str, Callable[[], object]] = {
        "nothing changes": lambda: time.sleep(_QUIET_S),
        "a model is added": lambda: put(quantize="int8"),
        "it is changed": lambda: put(quantize="int4"),
        "it is removed": lambda: admin.change("DELETE", "/admin/models/other"),
    }
    users = Users(address)
    list(admin.events("/v1/completions", {"prompt": "Warm", "max_tokens": 1, "stream": True}))
    spans = []
    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(users.stream), pool.submit(users.probe)]
        try:
            for name, step in steps.items():
                start = time.perf_counter()
                step()
                seconds = time.perf_counter() - start
                time.sleep(_AFTER_S)
                spans.append((name, seconds, start, time.perf_counter()))
        finally:
            users.done.set()
    for user in running:
        user.result()
    print(f"{_COLUMNS}\n{'|---' * 5}|")
    for name, seconds, start, end in spans:
        waits = (users.longest_ms(kind, start, end) for kind in ("first", "later", "health"))
        print(f"|{name}|{seconds:.1f}|{'|'.join(f'{wait:.0f}' for wait in waits)}|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="streams")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name")
    args = parser.parse_args()
    ModelFiles.locate(args.other).weights_folder(progress=True)  # the download is not measured
    steady = ModelConfig(source=args.model, name="steady", quantize="int8", threads=1)
    with targets.serving(steady) as server:
        measure(server.address, args.other)


if __name__ == "__main__":
    main()
