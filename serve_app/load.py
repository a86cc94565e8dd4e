"""A closed loop of streams, and what is measured on it."""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from itertools import chain, pairwise

import psutil

# Common words, one token each in most vocabularies.
_WORDS = """time year way day man world life hand part child eye woman place work week case point
company group problem fact money month book job word side kind head service friend father power
hour game line end member law car city name team idea"""

TEMPERATURE = 0.8
TOP_P = 0.95

# Given a prompt and a length, yields the count of tokens so far whenever some arrive.
Generate = Callable[[str, int], AsyncIterator[int]]


@dataclass(frozen=True)
class Workload:
    """The load to apply: one run for each count of streams."""

    streams: tuple[int, ...] = (1, 4, 16)
    prompt_words: int = 100
    new_tokens: int = 96
    rounds: int = 2  # requests that each stream sends, one after another


@dataclass(frozen=True)
class Result:
    """The figures of one run."""

    streams: int
    tokens_per_s: float  # output tokens over the whole run, prefill included
    first_token_ms: float  # median
    between_tokens_ms: float  # median of each answer's mean
    longest_pause_ms: float
    memory_mb: int | None


@dataclass(frozen=True)
class _Timing:
    """When the parts of one answer arrived."""

    arrivals_s: list[float]  # since its request was sent
    tokens: int

    @property
    def between_tokens_s(self) -> float:
        return (self.arrivals_s[-1] - self.arrivals_s[0]) / (self.tokens - 1)

    @property
    def longest_pause_s(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.arrivals_s)), default=0)


async def measure(generate: Generate, workload: Workload, pid: int | None) -> list[Result]:
    await _time_answer(generate, words=8, length=8)  # warm-up
    return [await _run(generate, workload, streams, pid) for streams in workload.streams]


async def _run(generate: Generate, workload: Workload, streams: int, pid: int | None) -> Result:
    async def client() -> list[_Timing]:
        return [
            await _time_answer(generate, workload.prompt_words, workload.new_tokens)
            for _ in range(workload.rounds)
        ]

    start = time.perf_counter()
    by_client = await asyncio.gather(*(client() for _ in range(streams)))
    elapsed = time.perf_counter() - start
    timings = list(chain.from_iterable(by_client))
    between_tokens_s = [timing.between_tokens_s for timing in timings if timing.tokens > 1]
    return Result(
        streams,
        tokens_per_s=sum(timing.tokens for timing in timings) / elapsed,
        first_token_ms=1000 * statistics.median(timing.arrivals_s[0] for timing in timings),
        between_tokens_ms=1000 * statistics.median(between_tokens_s or [0]),
        longest_pause_ms=1000 * max(timing.longest_pause_s for timing in timings),
        memory_mb=None if pid is None else memory_mb(pid),
    )


async def _time_answer(generate: Generate, words: int, length: int) -> _Timing:
    # Every prompt differs from its first words on, so that no prefix cache helps.
    prompt = " ".join(random.choices(_WORDS.split(), k=words))
    arrivals_s = []
    tokens = 0
    start = time.perf_counter()
    async for tokens_so_far in generate(prompt, length):
        arrivals_s.append(time.perf_counter() - start)
        tokens = tokens_so_far
    return _Timing(arrivals_s, tokens)


def memory_mb(pid: int) -> int:
    """Of a process and its descendants. Pages that they share count once, where the OS tells."""
    root = psutil.Process(pid)
    infos = [process.memory_full_info() for process in [root, *root.children(recursive=True)]]
    return sum(int(getattr(info, "pss", info.rss)) for info in infos) // 10**6
