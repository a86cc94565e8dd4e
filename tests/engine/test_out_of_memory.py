import pytest

from serve_app.engine.core import Engine
from tests.support.fake_runner import OWN_CACHES, PAGED, FakeRunner, continuation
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


@pytest.mark.parametrize("cache_spec", [PAGED, OWN_CACHES], ids=["paged", "own caches"])
@pytest.mark.parametrize("most", [1, 3, 8])
def test_steps_shrink_until_they_fit(most, cache_spec):
    runner = Cramped(lambda batch: len(batch.tokens) > most)
    runner.cache_spec = cache_spec
    engine = Engine(runner, 4)
    answers = finish(engine, *(job(prompt, max_tokens=9) for prompt in PROMPTS))
    assert [a.tokens for a in answers] == [continuation(prompt, 9) for prompt in PROMPTS]
    assert engine.scheduler.pool.held == 0


def test_the_youngest_is_preempted_and_full_steps_come_back():
    runner = Cramped(lambda batch: len(runner.steps) == 1)
    engine = Engine(runner, 4)
    old, young = (engine.add(job(prompt, max_tokens=2)) for prompt in PROMPTS[:2])
    engine.step()
    assert (engine.scheduler.running, list(engine.scheduler.waiting)) == ([old], [young])
    finish(engine)
    finish(engine, job([3] * 16, max_tokens=1))
    assert (runner.steps[1], runner.steps[-1]) == ([(0, 5), (0, 1)], [(0, 16)])


@pytest.mark.parametrize("cache_spec", [PAGED, OWN_CACHES], ids=["paged", "own caches"])
def test_only_a_sequence_that_cannot_fit_alone_fails(cache_spec):
    runner = Cramped(lambda batch: batch.positions.max() >= 10)
    runner.cache_spec = cache_spec
    jobs = (job(prompt, max_tokens=5) for prompt in PROMPTS[:2])
    long, short = finish(Engine(runner, 4), *jobs)
    assert str(long.error) == "The model ran out of memory."
    assert short.tokens == continuation(PROMPTS[1], 5)
