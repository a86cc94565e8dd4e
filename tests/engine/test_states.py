"""Saved recurrent states, on a tiny Qwen3.5. The CPU kernels make a reused one exact to the bit."""

from dataclasses import replace

import numpy as np
import pytest

from serve_app.engine.core import Engine
from serve_app.errors import SetupError
from tests.support.families import LAYOUTS
from tests.support.models import engine_for, finish, job, tiny_model

TEXT = np.random.default_rng(0).integers(3, 331, 200).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    tiny_model(folder, "qwen3_5_text", **LAYOUTS["qwen3_5_text"])
    return folder


@pytest.fixture(scope="module")
def runner(folder):
    return engine_for(folder).runner


def scored(prompt, max_tokens=4, **settings):
    return job(prompt, max_tokens=max_tokens, logprobs=0, **settings)


def ask(engine, prompt, max_tokens=4):
    [answer] = finish(engine, scored(prompt, max_tokens))
    return answer


def alone(folder, prompt, max_tokens=4):
    return ask(engine_for(folder), prompt, max_tokens).scores


def test_the_next_turn_starts_from_the_end_of_the_answer_or_else_of_the_prompt(folder, runner):
    engine = Engine(runner, 4)
    first = ask(engine, TEXT[:50], max_tokens=40)
    with_answer = TEXT[:50] + first.tokens + TEXT[:9]
    without_its_opening = TEXT[:46] + TEXT[100:130]
    for prompt, cached in ((with_answer, 80), (without_its_opening, 32)):
        answer = ask(engine, prompt)
        assert (answer.cached_tokens, answer.scores) == (cached, alone(folder, prompt))


def test_a_shared_start_is_saved_by_the_second_prompt_that_has_it(folder, runner):
    engine = Engine(runner, 4)
    prompts = [TEXT[:70] + [token] * 60 for token in (5, 6, 7)]
    answers = [ask(engine, prompt) for prompt in prompts]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 64]
    assert answers[2].scores == alone(folder, prompts[2])


def test_a_long_answer_does_not_push_other_saved_states_out(runner, monkeypatch):
    monkeypatch.setattr(runner, "cache_spec", replace(runner.cache_spec, state_slots=5))
    engine = Engine(runner, 4)
    ask(engine, TEXT[:30])
    ask(engine, TEXT[100:105], max_tokens=120)
    assert ask(engine, TEXT[:30]).cached_tokens == 16


def test_more_jobs_than_there_are_slots_for_wait_and_leave_none_held(folder, runner, monkeypatch):
    monkeypatch.setattr(runner, "cache_spec", replace(runner.cache_spec, state_slots=4))
    engine = Engine(runner, 8)
    prompts = [TEXT[start : start + 40] for start in (0, 50, 0, 100, 50)]
    answers = finish(engine, *(scored(prompt, 20) for prompt in prompts))
    assert [answer.scores for answer in answers] == [alone(folder, p, 20) for p in prompts]
    assert engine.scheduler.states._pool.held == 0


@pytest.mark.parametrize("error", [ValueError, MemoryError])
def test_a_step_that_fails_after_it_has_written_its_states_is_run_again(
    error, folder, runner, monkeypatch
):
    sizes, forward = [], runner.forward

    def failing_once(batch):
        logits = forward(batch)
        sizes.append(len(batch.sequence_ids))
        if len(sizes) == 5:
            raise error
        return logits

    monkeypatch.setattr(runner, "forward", failing_once)
    prompts = [TEXT[:30], TEXT[50:60]]
    answers = finish(Engine(runner, 4), *(scored(prompt, 10) for prompt in prompts))
    assert sizes[4] == 2
    assert [answer.scores for answer in answers] == [alone(folder, p, 10) for p in prompts]


def test_an_answer_resumed_on_another_replica_is_the_same(folder):
    whole = ask(engine_for(folder), TEXT[:30], max_tokens=30)
    [rest] = finish(engine_for(folder), scored(TEXT[:30], 30, generated=whole.tokens[:11]))
    assert rest.scores == whole.scores[11:]


@pytest.mark.parametrize("name", ["fused", "fused-gpu"])
def test_states_and_blocks_together_keep_to_the_budget(name, folder):
    runner = engine_for(folder, runner=name, kv_cache_gb=0.001).runner
    spec = runner.cache_spec
    states = 4 * (spec.state_slots + 2) * spec.state_layers * spec.state_size
    assert 0.4 < states / (0.001 * 2**30) <= 0.5
    assert states + runner.block_count * spec.block_bytes(4) <= 0.001 * 2**30
    with pytest.raises(SetupError, match="no room for one sequence's states"):
        engine_for(folder, runner=name, kv_cache_gb=0.0001)


def test_it_takes_no_drafts(folder, tmp_path):
    tiny_model(tmp_path)
    assert engine_for(folder).speculator is None
    with pytest.raises(SetupError, match="cannot use a 'draft'"):
        engine_for(folder, draft=str(tmp_path))
