from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.core import Engine
from serve_app.errors import ContextOverflowError
from tests.support.fake_runner import FakeRunner, continuation
from tests.support.models import finish, job


def make(max_batch=8, **runner):
    return Engine(FakeRunner(**runner), max_batch)


def test_a_long_prompt_is_chunked_and_running_streams_go_first():
    engine = make(max_step_tokens=8)
    engine.add(job([1, 2], max_tokens=4))
    engine.step()
    finish(engine, job([3] * 20, max_tokens=1))
    assert engine.runner.steps[1:] == [[(2, 1), (0, 7)], [(3, 1), (7, 7)], [(4, 1), (14, 6)]]


def test_max_batch_limits_running_sequences():
    engine = make(max_batch=2)
    finish(engine, *[job([token], max_tokens=3) for token in range(5)])
    assert max(map(len, engine.runner.steps)) == 2


@pytest.mark.parametrize(
    ("prompt", "cached"),
    [([1] * 12, 8), ([1] * 13, 12), ([1] * 7 + [2] * 6, 4), ([2] + [1] * 12, 0)],
)
def test_whole_blocks_of_a_prefix_are_reused(prompt, cached):
    engine = make()
    finish(engine, job([1] * 12, max_tokens=1))
    [progress] = finish(engine, job(prompt, max_tokens=3))
    assert (progress.cached_tokens, progress.tokens) == (cached, continuation(prompt, 3))


def test_the_youngest_is_preempted_and_resumes():
    engine = make(block_count=6)
    first, second = finish(engine, job([1] * 4, max_tokens=16), job([2] * 4, max_tokens=16))
    assert (first.tokens, second.tokens) == (continuation([1] * 4, 16), continuation([2] * 4, 16))
    assert [(13, 1)] in engine.runner.steps[:11]  # the older ran on alone
    assert second.cached_tokens == 0  # its own blocks are no cache hit


def test_a_job_continues_from_tokens_generated_elsewhere():
    want = continuation([5, 6], 10)
    [progress] = finish(make(), job([5, 6], want[:4], max_tokens=10))
    assert (progress.tokens, progress.finish_reason) == (want[4:], "length")


def test_a_cache_smaller_than_the_context_bounds_prompt_and_answer():
    fits, too_long = finish(make(block_count=3), job([1] * 5), job([1] * 12))
    assert (len(fits.tokens), fits.finish_reason) == (7, "length")
    assert isinstance(too_long.error, ContextOverflowError)


# Runs of two tokens, so that prompts often share prefixes.
prompts = st.lists(st.sampled_from([[0] * 3, [1] * 4, [0]]), min_size=1, max_size=4).map(
    lambda runs: [token for run in runs for token in run]
)
actions = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(0, 12), st.booleans()),
    st.tuples(st.just("cancel"), st.integers(0, 20)),
    st.tuples(st.just("step"), st.integers(1, 6)),
)


@settings(max_examples=300)
@given(st.lists(actions, max_size=30), st.integers(7, 14), st.integers(1, 12), st.integers(1, 5))
def test_no_block_leaks_or_is_shared_wrongly(script, blocks, budget, max_batch):
    engine = make(max_batch, block_count=blocks, max_step_tokens=budget)
    scheduler, live = engine.scheduler, []

    def step():
        engine.step()
        holders = Counter(block for sequence in scheduler.running for block in sequence.blocks)
        assert scheduler.pool.held == len(holders) <= blocks
        for sequence in scheduler.running:  # what may still be written has one holder
            assert all(
                holders[block] == 1
                for block in sequence.blocks[sequence.num_computed_tokens // 4 :]
            )

    for action, *args in script:
        if action == "add":
            prompt, count, scored = args
            sampling = {"max_tokens": count, "score_prompt": scored, "logprobs": 0}
            live.append((engine.add(job(prompt, **sampling)), *args))
        elif action == "cancel" and live:
            engine.cancel(live.pop(args[0] % len(live))[0])
        elif action == "step":
            for _ in range(args[0]):
                step()
    for _ in range(2000):
        if engine.idle:
            break
        step()

    assert engine.idle
    for sequence, prompt, count, scored in live:
        assert sequence.progress.tokens == continuation(prompt, count)
        assert len(sequence.progress.prompt_scores) == (len(prompt) - 1 if scored else 0)
    assert all(sum(size for _, size in chunks) <= budget for chunks in engine.runner.steps)
    assert sorted(scheduler.pool.acquire(blocks)[0]) == list(range(blocks))
