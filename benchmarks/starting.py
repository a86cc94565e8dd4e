"""How soon `tokenray serve` answers, and its size: `python -m benchmarks.starting CHECKOUT ...`.

The checkouts take turns. Ratios are of medians, the last checkout's over the first's.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from serve_app.cli.client import Client
from serve_app.errors import SetupError
from serve_app.load import memory_mb

_RUNS = 3
_SETTLING_S = 5
_IDLE_S = 10
_QUESTION = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "stream": True}


def start(checkout: Path, caches: Path, rests: bool) -> dict[str, float]:
    """Serve the default model, which is downloaded already."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [str(Path(sys.executable).with_name("tokenray")), "serve", "--port", str(port)]
    folders = {"PYTHONPATH": checkout, "XDG_CACHE_HOME": caches, "XDG_STATE_HOME": caches}
    environment = os.environ | {name: str(path) for name, path in folders.items()}
    began = time.perf_counter()
    with subprocess.Popen(
        command, cwd=checkout, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            if not any(b"is serving at" in line for line in process.stdout or ()):
                raise SetupError(f"the server of {checkout} did not start")
            list(Client(f"http://127.0.0.1:{port}", None).events("/v1/chat/completions", _QUESTION))
            figures = {"seconds to the first token": time.perf_counter() - began}
            return figures | _at_rest(process.pid, caches) if rests else figures
        finally:
            process.terminate()
            process.communicate()


def _at_rest(pid: int, caches: Path) -> dict[str, float]:
    time.sleep(_SETTLING_S)
    before = _cpu_s(pid)
    time.sleep(_IDLE_S)
    weights_mb = sum(file.stat().st_size for file in caches.rglob("*.weights")) / 1e6
    return {
        "cores when idle": (_cpu_s(pid) - before) / _IDLE_S,
        "MB without the weights": (memory_mb(pid) or 0) - weights_mb,
    }


def _cpu_s(pid: int) -> float:
    launcher = psutil.Process(pid)
    total = 0.0
    for process in [launcher, *launcher.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path)
    checkouts = [path.resolve() for path in parser.parse_args().checkouts]
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    results: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    for checkout in checkouts * _RUNS:
        with tempfile.TemporaryDirectory() as caches:
            for state in ("Empty caches", "Warm caches"):
                figures = start(checkout, Path(caches), rests=state == "Warm caches")
                for name, value in figures.items():
                    results[f"{state}: {name}"][checkout].append(value)
    print("", "", *checkouts, "Ratio", "", sep="|")
    print("|---" * (len(checkouts) + 2) + "|")
    for name, by_checkout in results.items():
        cells = (", ".join(f"{value:.4g}" for value in runs) for runs in by_checkout.values())
        medians = [statistics.median(runs) for runs in by_checkout.values()]
        print("", name, *cells, f"{medians[-1] / medians[0]:.2f}", "", sep="|")


if __name__ == "__main__":
    main()
