"""Ranks as real processes, on gloo."""

import multiprocessing
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from serve_app.backends.torch import followers
from serve_app.engine.self_test import ModelFailedError
from serve_app.errors import SetupError
from serve_app.weights.lora import LowRank, read_adapter
from tests.support.models import (
    PROMPTS,
    adapt,
    check_greedy,
    engine_for,
    finish,
    greedy_reference,
    job,
    logits_in_chunks,
    tiny_model,
)
from tests.support.server import has_ended, wait_for
from tests.support.vision import picture, tiny_vision_model

SPLIT = {"device": "cpu", "tensor_parallel": True, "max_batch": 4, "kv_cache_gb": 0.01}


def rank_processes():
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if followers._PROGRAM in child.cmdline()]


@contextmanager
def split_engine(folder, ranks, **settings):
    engine = engine_for(folder, gpu=ranks, **SPLIT, **settings)
    try:
        yield engine
    finally:
        engine.runner.backend.followers.close()
    assert rank_processes() == []


def test_two_ranks_answer_change_adapters_and_end_together(tmp_path):
    model = tiny_model(tmp_path)
    adapted = adapt(model, tmp_path / "a", target_modules="all-linear")
    with split_engine(tmp_path, 2) as engine:
        check_greedy(model, engine)
        [follower] = rank_processes()
        listening = [c.laddr.ip for c in follower.net_connections() if c.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}

        misfit = {"model.layers.0.mlp.up_proj": LowRank(np.ones((2, 5)), np.ones((5, 2)))}
        with pytest.raises(SetupError, match="does not fit this model"):
            engine.runner.change_adapters([], {"b": misfit})
        engine.runner.change_adapters([], {"a": read_adapter(tmp_path / "a")})
        prompt = PROMPTS[2]
        answers = finish(engine, job(prompt, adapter="a", max_tokens=8), job(prompt, max_tokens=8))
        assert [a.tokens for a in answers] == [
            greedy_reference(m, prompt, 8) for m in (adapted, model)
        ]

        sequence = engine.add(job(prompt, max_tokens=100))
        engine.step()
        follower.kill()
        assert str(engine.runner.lost.result(10)) == "its rank 1 ended with status -9"
        with pytest.raises(ModelFailedError, match="its rank 1 ended"):
            engine.step()
        assert sequence.progress.error is None  # so that another replica can continue it


@pytest.mark.slow
def test_four_ranks_give_transformers_logits_and_an_error_on_one_ends_all(tmp_path, monkeypatch):
    def run_out(batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    want = tiny_model(tmp_path)(torch.tensor([PROMPTS[2]])).logits[0].detach()
    with split_engine(tmp_path, 4) as engine:
        got = logits_in_chunks(engine.runner, PROMPTS[2], [30, 1, 2])
        np.testing.assert_allclose(got, want, atol=1e-4)
        monkeypatch.setattr(engine.runner.backend.executor, "forward", run_out)
        with pytest.raises(ModelFailedError, match="its rank 0 failed: CUDA out of memory"):
            finish(engine, job(PROMPTS[1]))
        assert rank_processes() == []


@pytest.mark.slow
def test_followers_get_the_vectors_of_pictures(tmp_path):
    _, processor = tiny_vision_model(tmp_path, "qwen3_5")
    prompt = processor.encode(("a", picture(0), "is"))
    seeing = replace(job(prompt.tokens, max_tokens=6, logprobs=0), media=prompt.media)
    [want] = finish(engine_for(tmp_path, runner="fused-gpu"), seeing)
    with split_engine(tmp_path, 2) as engine:
        [got] = finish(engine, seeing)
    assert got.tokens == want.tokens
    logprobs = [[score.logprob for score in answer.scores] for answer in (got, want)]
    np.testing.assert_allclose(*logprobs, atol=1e-4)


def test_a_follower_that_cannot_start_fails_the_load(tmp_path, monkeypatch):
    tiny_model(tmp_path)
    monkeypatch.setattr(followers, "_PROGRAM", "no_such_module")
    with pytest.raises(SetupError, match=r"^its rank 1 ended with status 1$"):
        engine_for(tmp_path, gpu=2, **SPLIT)


def start_a_follower_and_hang(folder, report):
    follower = followers._start(1, folder)
    report.send(follower.process.pid)
    time.sleep(60)


def test_a_follower_does_not_outlive_the_first_rank(tmp_path):
    """It is still importing, and so does not read its connection."""
    ours, theirs = multiprocessing.Pipe()
    arguments = str(tmp_path), theirs
    first = multiprocessing.get_context("fork").Process(
        target=start_a_follower_and_hang, args=arguments
    )
    first.start()
    follower = psutil.Process(ours.recv())
    first.kill()
    first.join()
    wait_for(lambda: has_ended(follower))
    assert not tmp_path.exists()
