import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.ngrams import NgramDrafter
from tests.support.drafting import CPU, draft_model, make
from tests.support.fake_runner import Knowing, continuation, next_token
from tests.support.models import finish, job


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


@pytest.mark.parametrize(("streams", "drafts"), [(1, True), (4, True), (16, False)])
def test_a_full_batch_has_no_drafts(streams, drafts):
    engine = make(NgramDrafter(), CPU, lambda context: context[-3], block_count=400)
    finish(engine, *[job([1, 2, 3] * 4, max_tokens=40)] * streams)
    full = [chunks for chunks in engine.runner.steps[4:] if len(chunks) == streams]
    assert any(size > 1 for chunks in full for _, size in chunks) == drafts
