from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.core import Engine
from serve_app.engine.draft_model import ModelDrafter
from serve_app.engine.ngrams import NgramDrafter, longest_match
from serve_app.engine.speculation import RowCosts, Speculator
from tests.support.fake_runner import FakeRunner, Knowing, continuation, next_token
from tests.support.models import finish, job

FREE, CPU = RowCosts(64, 0, 0, 64), RowCosts(3, 0.1, 0.18, 16)


def make(drafter=None, costs=FREE, rule=next_token, max_batch=32, **sizes):
    runner = FakeRunner(**sizes)
    runner.next_token = rule
    return Engine(runner, max_batch, drafter and Speculator(drafter, costs))


def draft_model(rule=next_token, cost=0.01, **sizes):
    return ModelDrafter(make(rule=rule, **sizes).runner, 8, cost)


def mostly_right(context):
    return next_token(context) ^ (len(context) % 5 == 0)


def outcome(progress):
    return progress.tokens, progress.scores, progress.prompt_scores, progress.finish_reason


prompts = st.lists(st.sampled_from([[0] * 3, [1, 2, 1, 2], [0]]), min_size=1, max_size=3).map(
    lambda runs: [token for run in runs for token in run]
)
samplings = st.fixed_dictionaries(
    {"max_tokens": st.integers(2, 16), "generated": st.lists(st.integers(0, 7), max_size=1)},
    optional={
        "temperature": st.sampled_from([0.2, 1.0]),
        "seed": st.integers(0, 3),
        "repetition_penalty": st.just(3.0),
        "frequency_penalty": st.just(0.6),
        "min_tokens": st.integers(0, 8),
        "stop_token_ids": st.just([3]),
        "logprobs": st.just(2),
        "score_prompt": st.just(True),
    },
)


@settings(max_examples=100)
@given(
    st.lists(st.builds(lambda p, s: job(p, **s), prompts, samplings), min_size=1, max_size=4),
    st.sampled_from(["knowing", "ngrams", "model", "cramped model"]),
    st.sets(st.integers(0, 28), max_size=8),
    st.integers(7, 20),
    st.integers(2, 20),
)
def test_nothing_changes_but_the_number_of_steps(jobs, kind, wrong_at, blocks, budget):
    want = [finish(make(), job)[0] for job in jobs]
    texts = [[*job.prompt, *job.generated, *w.tokens] for job, w in zip(jobs, want, strict=True)]
    drafter = {
        "knowing": Knowing(texts, wrong_at),
        "ngrams": NgramDrafter(),
        "model": draft_model(mostly_right),
        "cramped model": draft_model(mostly_right, block_count=5, max_step_tokens=3),
    }[kind]
    engine = make(drafter, block_count=blocks, max_step_tokens=budget)
    assert [*map(outcome, finish(engine, *jobs))] == [*map(outcome, want)]
    # The fake runner reads its tokens back, so a published block with a wrong draft would show.
    for text in texts:
        [again] = finish(engine, job(text[:-1], max_tokens=1))
        assert again.tokens == continuation(text[:-1], 1)
    assert all(sum(size for _, size in chunks) <= budget for chunks in engine.runner.steps)
    assert engine.scheduler.pool.held == 0
    assert "model" not in kind or drafter.scheduler.pool.held == 0


def test_a_step_gives_the_right_draft_tokens_and_one_more():
    text = [1, 2, *continuation([1, 2], 12)]
    engine = make(Knowing([text], wrong_at={5}))
    finish(engine, job([1, 2], max_tokens=12))
    assert engine.runner.steps == [[(0, 2)], [(2, 7)], [(5, 7)], [(12, 1)]]
    assert (engine.num_draft_tokens, engine.num_accepted_tokens) == (12, 8)


def test_drafts_preempt_nobody():
    engine = make(Knowing([[1] * 30, [2] * 30]), rule=lambda context: context[0], block_count=2)
    first, second = (engine.add(job([token] * 2)) for token in (1, 2))
    engine.step()
    engine.step()
    assert engine.scheduler.running == [first, second]
    assert engine.runner.steps[1] == [(2, 2), (2, 2)]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 5))
def test_the_longest_match_is_found_and_of_equals_the_latest(text, most):
    matches = [
        (length, end)
        for end in range(1, len(text))
        for length in range(1, min(most, end) + 1)
        if text[end - length : end] == text[-length:]
    ]
    assert longest_match(array("i", text), most) == max(matches, default=(0, len(text)))


def test_ngrams_back_off_while_they_miss_and_come_back():
    def rule(context):
        return next_token(context) if len(context) < 300 else context[-50]

    engine = make(NgramDrafter(), CPU, rule, block_count=200, max_context=800)
    finish(engine, job([1], max_tokens=700))
    chunks = [chunk for [chunk] in engine.runner.steps]
    missing = [size for start, size in chunks if 100 < start < 300]
    assert sum(map(CPU.of_step, missing)) < 1.03 * 200
    assert sum(start > 400 for start, _ in chunks) < 300 / 8


@pytest.mark.parametrize(("streams", "drafts"), [(1, True), (4, True), (16, False)])
def test_a_full_batch_has_no_drafts(streams, drafts):
    engine = make(NgramDrafter(), CPU, lambda context: context[-3], block_count=400)
    finish(engine, *[job([1, 2, 3] * 4, max_tokens=40)] * streams)
    full = [chunks for chunks in engine.runner.steps[4:] if len(chunks) == streams]
    assert any(size > 1 for chunks in full for _, size in chunks) == drafts


def test_a_draft_model_drafts_sampled_tokens_and_computes_each_once():
    drafter = draft_model()
    engine = make(drafter)
    finish(engine, job([1, 2], max_tokens=60, temperature=1.0, seed=5, presence_penalty=0.5))
    assert engine.num_accepted_tokens == engine.num_draft_tokens > 45
    chunks = [chunk for [chunk] in drafter.runner.steps]
    positions = [start + i for start, size in chunks for i in range(size)]
    assert positions == list(range(len(positions)))


def test_a_draft_model_that_misses_is_seldom_asked():
    sizes = {"block_count": 200, "max_context": 800}
    drafter = draft_model(lambda context: next_token(context) ^ 1, 0.3, **sizes)
    engine = make(drafter, CPU, **sizes)
    finish(engine, job([1], max_tokens=600))
    assert 20 < len(drafter.runner.steps) < 100
