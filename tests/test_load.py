import asyncio
from types import SimpleNamespace

import pytest

from serve_app import load


def test_the_figures_of_a_stream_whose_times_are_known(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    async def generate(prompt, length):
        for delay_s, tokens_so_far in [(0.2, 1), (0.5, 4), (0.3, 5)]:
            clock.now += delay_s
            yield tokens_so_far

    [result] = asyncio.run(load.measure(generate, load.Workload(streams=(1,)), pid=None))
    assert vars(result) == pytest.approx(
        {
            "streams": 1,
            "tokens_per_s": 5,
            "first_token_ms": 200,
            "between_tokens_ms": 200,
            "longest_pause_ms": 500,
            "memory_mb": None,
        }
    )
