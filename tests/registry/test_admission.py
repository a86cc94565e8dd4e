import asyncio

import pytest

from serve_app.errors import OverloadedError, UnavailableError
from serve_app.registry.admission import Admission, RetiredError
from tests.support.loops import on_a_loop, settle


async def start(admission, requeued=False):
    """A job that stays open until its task is cancelled."""

    async def job():
        async with admission.admitted(requeued):
            await asyncio.Event().wait()

    task = asyncio.create_task(job())
    await settle()
    return task


def counts(admission):
    return len(admission.arrivals), admission.use.jobs


@on_a_loop
async def test_jobs_wait_until_it_opens_and_the_manager_hears_of_the_first():
    told = []
    admission = Admission("m", 2, 600, lambda: told.append(admission.use))
    first, second, third = [await start(admission) for _ in range(3)]
    assert isinstance(third.exception(), OverloadedError)
    assert [use.waited_s is not None for use in told] == [True]
    second.cancel()
    admission.set_phase("open")
    await settle()
    assert (counts(admission), admission.use.waited_s) == ((0, 1), None)
    first.cancel()
    await settle()
    assert counts(admission) == (0, 0)


@on_a_loop
async def test_once_it_is_closed_only_an_answer_that_has_begun_passes():
    admission = Admission("m", 9, 600, lambda: None)
    admission.set_phase("closed")
    jobs = [await start(admission), await start(admission, requeued=True)]
    assert counts(admission) == (1, 1)
    admission.set_phase(None)
    with pytest.raises(RetiredError):
        await jobs[0]


@on_a_loop
async def test_a_wait_has_its_limit():
    admission = Admission("m", 9, 0.01, lambda: None)
    with pytest.raises(UnavailableError, match="other models still have its room"):
        await (await start(admission))
    assert counts(admission) == (0, 0)
