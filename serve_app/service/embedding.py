"""Running a request that embeds or reranks: its texts go to the replicas in a few jobs."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from serve_app.routing.failover import Failover
from serve_app.service.usage import UsageCounter, note_result
from serve_app.types import EncodedInputs, Inputs, Job, ModelCard, RequestRecord, SamplingParams

Encode = Callable[[str, Inputs], Awaitable[EncodedInputs]]  # with a model's tokenizer

# A call into Ray costs a few milliseconds, whatever its size. But a job holds a slot until it ends,
# and is computed again if its replica is lost.
_TOKENS_A_JOB = 8192
_CHARACTERS_A_CALL = 128 << 10  # to the tokenizer, where other long prompts wait meanwhile
_SHARE_OF_SLOTS = 0.25  # of one replica's, that one request may hold


async def embed(
    card: ModelCard, inputs: Inputs, encode: Encode, failover: Failover, record: RequestRecord
) -> NDArray[np.float32]:
    """[inputs, dimensions]. All texts are checked before any is computed."""
    jobs: list[Job] = []
    for part in _runs([len(item) for item in inputs.items], _CHARACTERS_A_CALL):
        some = replace(inputs, items=inputs.items[part], first_index=part.start)
        jobs += _jobs(await encode(card.base, some), card, record)
    UsageCounter(record).begin(sum(len(job.prompt) for job in jobs))
    results: dict[int, NDArray[np.float32]] = {}
    waiting = iter(enumerate(jobs))

    async def work() -> None:
        for index, job in waiting:
            results[index] = await _run(job, failover, record)

    at_once = max(2, int(_SHARE_OF_SLOTS * failover.replicas.max_batch))
    try:
        async with asyncio.TaskGroup() as group:
            for _ in jobs[:at_once]:
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return np.concatenate([results[index] for index in range(len(jobs))])


def _jobs(encoded: EncodedInputs, card: ModelCard, record: RequestRecord) -> Iterator[Job]:
    start = 0
    for part in _runs([span.length for span in encoded.spans], _TOKENS_A_JOB):
        spans = encoded.spans[part]
        end = start + sum(span.length for span in spans)
        yield Job(
            encoded.tokens[start:end],
            SamplingParams(),
            adapter=card.adapter,
            tenant=record.key,
            task="embed",
            inputs=spans,
        )
        start = end


async def _run(job: Job, failover: Failover, record: RequestRecord) -> NDArray[np.float32]:
    async with aclosing(failover.reports(job, list, record)) as reports:
        async for progress in reports:
            if progress.is_last:
                break
    if progress.error:
        raise progress.error
    record.prompt_tokens += len(job.prompt)
    record.cached_tokens += progress.cached_tokens
    note_result(record, progress)
    vectors: NDArray[np.float32] = progress.vectors
    return vectors


def _runs(sizes: Sequence[int], most: int) -> Iterator[slice]:
    """Neighbours, until their sizes add up to `most`."""
    start = 0
    total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if total >= most or end == len(sizes):
            yield slice(start, end)
            start = end
            total = 0
