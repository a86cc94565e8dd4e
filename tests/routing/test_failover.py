import asyncio
from types import SimpleNamespace

import pytest

from serve_app.errors import ReplicaLostError
from serve_app.routing.failover import Failover
from serve_app.types import Job, Progress, RequestRecord, SamplingParams

POISON, LENGTH = 13, 100


class Fragile:
    """One replica that counts upwards. A poisoned job kills it, with all jobs that are on it."""

    card = SimpleNamespace(name="m")

    def __init__(self, tokens_before_death):
        self.deaths, self._tokens_before_death = 0, tokens_before_death

    async def generate(self, job, requeued):
        await asyncio.sleep(0)  # all that are waiting join the same replica
        life = self.deaths
        for made, token in enumerate(range(len(job.generated), LENGTH)):
            await asyncio.sleep(0)
            self.deaths += (
                job.prompt == [POISON] and made == self._tokens_before_death and life == self.deaths
            )
            if life != self.deaths:
                raise ReplicaLostError("lost")
            yield Progress([token])


async def answer(failover, first, seed=0):
    tokens, job = [], Job([first], SamplingParams(seed=seed))
    async for progress in failover.reports(job, tokens.copy, RequestRecord("")):
        tokens += progress.tokens
    return tokens


@pytest.mark.parametrize(("tokens_before_death", "deaths"), [(0, 3), (1, 10)])
@pytest.mark.parametrize("place", [0, 2, 4])
def test_a_job_that_kills_replicas_fails_alone_and_is_not_let_in_again(
    place, tokens_before_death, deaths
):
    async def run():
        failover, prompts = Failover(Fragile(tokens_before_death)), [1, 2, 3, 4]
        prompts.insert(place, POISON)
        answers = (answer(failover, prompt) for prompt in prompts)
        results = await asyncio.gather(*answers, return_exceptions=True)
        assert "keep dying on this request" in str(results.pop(place))
        assert results == [list(range(LENGTH))] * 4
        with pytest.raises(ReplicaLostError):
            await answer(failover, POISON, seed=1)
        assert failover.replicas.deaths == deaths

    asyncio.run(run())
