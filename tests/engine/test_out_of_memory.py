import pytest

from serve_app.engine.core import Engine
from serve_app.engine.sampler import Sampler
from tests.support.fake_runner import FakeRunner, continuation
from tests.support.models import finish, job

PROMPTS = [[1, 2, 3] * 4, [4], [5, 6], [7] * 9]


class Cramped(FakeRunner):
    """Runs out of memory after it has written to the cache."""

    def __init__(self, too_much):
        super().__init__()
        self.too_much = too_much

    def forward(self, batch):
        logits = super().forward(batch)
        if self.too_much(batch):
            raise MemoryError
        return logits


@pytest.mark.parametrize("shares_blocks", [True, False])
@pytest.mark.parametrize("most", [1, 3, 8])
def test_steps_shrink_until_they_fit(most, shares_blocks, team):
    runner = Cramped(lambda batch: sum(len(chunk.tokens) for chunk in batch) > most)
    runner.shares_blocks = shares_blocks
    engine = Engine(runner, Sampler(team), 4)
    answers = finish(engine, *(job(prompt, max_tokens=9) for prompt in PROMPTS))
    assert [a.tokens for a in answers] == [continuation(prompt, 9) for prompt in PROMPTS]
    assert engine.scheduler.pool.held == 0


def test_the_youngest_is_preempted_and_full_steps_come_back(team):
    runner = Cramped(lambda batch: len(runner.steps) == 1)
    engine = Engine(runner, Sampler(team), 4)
    old, young = (engine.add(job(prompt, max_tokens=2)) for prompt in PROMPTS[:2])
    engine.step()
    assert (engine.scheduler.running, list(engine.scheduler.waiting)) == ([old], [young])
    finish(engine)
    finish(engine, job([3] * 16, max_tokens=1))
    assert (runner.steps[1], runner.steps[-1]) == ([(0, 5), (0, 1)], [(0, 16)])


@pytest.mark.parametrize("shares_blocks", [True, False])
def test_only_a_sequence_that_cannot_fit_alone_fails(shares_blocks, team):
    runner = Cramped(lambda batch: any(c.start + len(c.tokens) > 10 for c in batch))
    runner.shares_blocks = shares_blocks
    jobs = (job(prompt, max_tokens=5) for prompt in PROMPTS[:2])
    long, short = finish(Engine(runner, Sampler(team), 4), *jobs)
    assert str(long.error) == "The model ran out of memory."
    assert short.tokens == continuation(PROMPTS[1], 5)
