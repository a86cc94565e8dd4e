"""Long prompts beside other requests, on a clock that only the runner moves."""

import pytest

from serve_app.engine.core import Engine
from tests.support.fake_runner import FakeRunner, spans
from tests.support.models import finish, job


class Costly(FakeRunner):
    """By default a small model on a CPU, whose tokens cost more as their context grows."""

    next_token = staticmethod(lambda context: 0)

    def __init__(self, step_s=0.011, token_s=0.002, max_step_tokens=256):
        super().__init__(8000, max_step_tokens, 8000)
        self.step_s, self.token_s, self.times = step_s, token_s, []

    def forward(self, batch):
        tokens = sum(count * (1 + start / 2000) for start, count in spans(batch))
        self.times.append(self.step_s + tokens * self.token_s)
        return super().forward(batch)


def make(streams=0, **costs):
    runner = Costly(**costs)
    engine = Engine(runner, 200, clock=lambda: sum(runner.times))
    finish(engine, job([1], max_tokens=2))
    started = [engine.add(job([1, 1])) for _ in range(streams)]
    while not all(sequence.num_generated_tokens > 1 for sequence in started):
        engine.step()
    return engine


def until_first_token(engine, *sequences):
    """The chunks and the seconds of each step until all have a token."""
    before = len(engine.runner.steps)
    while not all(sequence.num_generated_tokens for sequence in sequences):
        engine.step()
    return engine.runner.steps[before:], engine.runner.times[before:]


def sizes(steps):
    return [sum(size for _, size in chunks) for chunks in steps]


def test_a_prompt_alone_takes_whole_steps():
    engine = make()
    steps, _ = until_first_token(engine, engine.add(job([2] * 1000)))
    assert sizes(steps) == [256, 256, 256, 232]


def test_a_stream_stays_smooth_and_the_prompt_is_hardly_slower():
    engine, alone = make(streams=1), make()
    steps, times = until_first_token(engine, engine.add(job([2] * 4000)))
    assert max(times) < 0.11
    assert [chunks[0] for chunks in steps] == [(3 + i, 1) for i in range(len(steps))]
    assert sum(times) < 1.2 * sum(until_first_token(alone, alone.add(job([2] * 4000)))[1])


@pytest.mark.parametrize(("step_s", "token_s"), [(0.008, 2e-5), (0.15, 2e-4)])
def test_where_tokens_are_cheap_beside_a_step_prompts_get_many(step_s, token_s):
    engine = make(streams=4, step_s=step_s, token_s=token_s, max_step_tokens=512)
    steps, _ = until_first_token(engine, engine.add(job([2] * 3000)))
    assert sizes(steps)[4:-1] == [512] * 4


def test_many_streams_leave_a_long_prompt_half_of_the_rows():
    engine = make(streams=100)
    steps, _ = until_first_token(engine, engine.add(job([2] * 500)))
    assert sizes(steps)[1:-1] == [200] * 4


def test_a_burst_of_short_prompts_is_not_held_back():
    engine = make(streams=1)
    burst = [engine.add(job([i // 8 % 8, i % 8] + [3] * 98)) for i in range(30)]
    steps, _ = until_first_token(engine, *burst)
    assert set(sizes(steps)[:-1]) == {256}


@pytest.mark.parametrize("streams", [0, 1])
def test_a_short_or_cached_prompt_overtakes_long_ones(streams):
    engine = make(streams)
    until_first_token(engine, engine.add(job([5] * 3000, max_tokens=1)))
    for token in (2, 3):
        engine.add(job([token] * 3000))
    engine.step()
    quick = engine.add(job([4] * 50)), engine.add(job([5] * 3000 + [6] * 20))
    steps, _ = until_first_token(engine, *quick)
    assert len(steps) == 1
    assert sizes(steps)[0] < 128


def test_short_prompts_do_not_starve_a_long_one():
    engine = make()
    long = engine.add(job([2] * 400))
    for step in range(60):
        for i in range(3):
            engine.add(job([step // 8, step % 8, i] + [3] * 97, max_tokens=1))
        engine.step()
    assert long.num_generated_tokens


def test_prompts_that_arrive_together_compute_what_they_share_once():
    engine = make()
    engine.runner.steps.clear()
    finish(engine, *(job([2] * 1000 + [i] * (9 - i), max_tokens=1) for i in range(4)))
    assert sum(sizes(engine.runner.steps)) == 1000 + 9 + 8 + 7 + 6
