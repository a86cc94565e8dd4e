import asyncio
from contextlib import aclosing

import pytest

from serve_app.engine.core import Engine
from serve_app.engine.loop import EngineLoop
from serve_app.engine.self_test import ModelFailedError
from tests.support.fake_runner import FakeRunner, continuation
from tests.support.models import job


def run(runner, scenario):
    async def main():
        loop = EngineLoop(Engine(runner, 8))
        try:
            return await asyncio.wait_for(scenario(loop), 60)
        finally:
            loop.close()

    return asyncio.run(main())


async def reports(loop, job):
    return [progress async for progress in loop.stream(job)]


def test_the_first_token_comes_alone_and_none_is_lost():
    got = run(FakeRunner(), lambda loop: reports(loop, job([1], max_tokens=50)))
    chunks = [progress.tokens for progress in got if progress.tokens]
    assert len(chunks[0]) == 1
    assert [token for chunk in chunks for token in chunk] == continuation([1], 50)


def test_closing_a_stream_frees_its_sequence():
    async def scenario(loop):
        async with aclosing(loop.stream(job([1]))) as stream:
            await anext(stream)
        await reports(loop, job([2], max_tokens=1))  # commands run in order
        return loop.engine.idle, loop.engine.scheduler.pool.held

    assert run(FakeRunner(block_count=10**5, max_context=10**6), scenario) == (True, 0)


def test_a_job_that_cannot_be_added_fails_alone():
    async def scenario(loop):
        jobs = job([1], max_tokens=30), job([2**40]), job([])
        return await asyncio.gather(*(reports(loop, job) for job in jobs)), not loop.failure.done()

    (served, [overflowing], [empty]), alive = run(FakeRunner(), scenario)
    assert (overflowing.error.status, empty.error.status, alive) == (500, 400, True)
    assert [token for progress in served for token in progress.tokens] == continuation([1], 30)


def test_prompt_scores_leave_before_any_token():
    scored = job([1] * 60, max_tokens=1, logprobs=0, score_prompt=True)
    got = run(FakeRunner(), lambda loop: reports(loop, scored))
    assert (len(got[0].prompt_scores), got[0].tokens) == (16, [])
    assert sum(len(progress.prompt_scores) for progress in got) == 59


def test_the_loop_outlives_a_failed_step():
    class Flaky(FakeRunner):
        def forward(self, batch):
            if batch.tokens[0] == 7:
                raise MemoryError
            return super().forward(batch)

    async def scenario(loop):
        return [(await reports(loop, job([token], max_tokens=1)))[-1] for token in (7, 1)]

    failed, served = run(Flaky(), scenario)
    assert failed.error.status == 500
    assert served.tokens == continuation([1], 1)


class Panic(BaseException):
    pass


@pytest.mark.parametrize(("raised", "reported"), [(RuntimeError, ModelFailedError), (Panic, Panic)])
def test_a_failed_model_ends_the_loop_and_answers_no_stream_with_an_error(raised, reported):
    class Broken(FakeRunner):
        def forward(self, batch):
            raise raised("CUDA error: an illegal memory access")

    async def scenario(loop):
        stream = asyncio.create_task(reports(loop, job([1])))
        failure = await loop.failure
        await asyncio.sleep(0)
        return failure, stream.cancel()

    failure, was_still_open = run(Broken(), scenario)
    assert (type(failure), was_still_open) == (reported, True)
    assert "illegal memory access" in str(failure)
