"""What would limit a step on many cores: `python -m benchmarks.threads`. It runs on few."""

import statistics
import time
from typing import Any

import numba
import numpy as np

from serve_app.kernels.cpu.team import Team, Worker, claim, start_helpers
from serve_app.planning.machine import usable_cores

_RUNS = 3
_LAUNCHES = 200
_STAGES = 10_000
_ARRAYS = tuple(np.zeros((1, 1), np.float32) for _ in range(30))  # as many as a forward pass takes


@numba.njit(nogil=True, _nrt=False)  # type: ignore[untyped-decorator]
def _do_nothing(worker: Worker, stages: int, items: int, arrays: Any) -> None:
    start_helpers(worker)
    for _ in range(stages):
        while claim(worker, items):
            pass


def _launch_us(team: Team) -> float:
    """Of the calling thread. Helpers start beside each other, so their time does not add up."""
    times = []
    for _ in range(_LAUNCHES):
        start = time.thread_time()
        team.run(_do_nothing, 0, 0, _ARRAYS)
        times.append(time.thread_time() - start)
        time.sleep(0.002)
    return 1e6 * statistics.median(times)


def _stage_us(team: Team) -> float:
    start = time.perf_counter()
    team.run(_do_nothing, _STAGES, 64, _ARRAYS)
    return 1e6 * (time.perf_counter() - start) / _STAGES


def main() -> None:
    Team(1).run(_do_nothing, 0, 0, _ARRAYS)
    cases = [("A launch", _launch_us, size) for size in (1, 2, 8, 32)]
    cases.append(("An empty stage", _stage_us, usable_cores()))
    print("|What|Threads|µs|\n|---|---|---|")
    for name, measure, size in cases:
        team = Team(size)
        print("", name, size, ", ".join(f"{measure(team):.3g}" for _ in range(_RUNS)), "", sep="|")


if __name__ == "__main__":
    main()
