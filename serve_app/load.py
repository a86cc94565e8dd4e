"""A closed loop of streams, and what is measured on it."""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from itertools import pairwise

import psutil

# Common words, one token each in most vocabularies.
_WORDS = """time year way day man world life hand part child eye woman place work week case point
company group problem fact money month book job word side kind head service friend father power
hour game line end member law car city name team idea"""

TEMPERATURE, TOP_P = 0.8, 0.95

# Given a prompt and a length, yields the count of tokens so far whenever some arrive.
Generate = Callable[[str, int], AsyncIterator[int]]


@dataclass(frozen=True)
class Workload:
    streams: tuple[int, ...] = (1, 4, 16)
    prompt_words: int = 100
    new_tokens: int = 96
    rounds: int = 2


@dataclass(frozen=True)
class Result:
    streams: int
    tokens_per_s: float  # output tokens over the whole run, prefill included
    first_token_ms: float  # median
    between_tokens_ms: float  # median of each answer's mean
    longest_pause_ms: float
    memory_mb: int | None


async def measure(generate: Generate, workload: Workload, pid: int | None) -> list[Result]:
    await _answer(generate, 8, 8)  # warm-up
    return [await _run(generate, workload, streams, pid) for streams in workload.streams]


async def _run(generate: Generate, workload: Workload, streams: int, pid: int | None) -> Result:
    async def client() -> list[tuple[list[float], int]]:
        size = workload.prompt_words, workload.new_tokens
        return [await _answer(generate, *size) for _ in range(workload.rounds)]

    start = time.perf_counter()
    clients = await asyncio.gather(*(client() for _ in range(streams)))
    elapsed = time.perf_counter() - start
    answers = [answer for answers in clients for answer in answers]
    between = [(times[-1] - times[0]) / (count - 1) for times, count in answers if count > 1]
    pauses = [later - earlier for times, _ in answers for earlier, later in pairwise(times)]
    return Result(
        streams,
        tokens_per_s=sum(count for _, count in answers) / elapsed,
        first_token_ms=1000 * statistics.median(times[0] for times, _ in answers),
        between_tokens_ms=1000 * statistics.median(between or [0]),
        longest_pause_ms=1000 * max(pauses, default=0),
        memory_mb=None if pid is None else memory_mb(pid),
    )


async def _answer(generate: Generate, words: int, length: int) -> tuple[list[float], int]:
    # Every prompt differs from its first words on, so that no prefix cache helps.
    prompt = " ".join(random.choices(_WORDS.split(), k=words))
    start, times, count = time.perf_counter(), [], 0
    async for so_far in generate(prompt, length):
        times.append(time.perf_counter() - start)
        count = so_far
    return times, count


def memory_mb(pid: int) -> int:
    """Of a process and its descendants. Pages that they share count once, where the OS tells."""
    root = psutil.Process(pid)
    infos = [process.memory_full_info() for process in [root, *root.children(recursive=True)]]
    return sum(int(getattr(info, "pss", info.rss)) for info in infos) // 10**6
