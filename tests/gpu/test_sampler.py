"""Against the CPU's sampler, which its own tests hold against transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from serve_app.backends.cpu.sampler import CpuSampler
from serve_app.backends.torch.sampler import TorchSampler
from serve_app.engine.sampling import SampleRow
from serve_app.engine.sequence import Sequence
from serve_app.types import Job, SamplingParams
from tests.gpu.hardware import DEVICE

VOCABULARY = 203
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.5, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.6},
    {"min_p": 0.1},
    {"top_k": 1000, "top_p": 0.999},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
    {"logit_bias": {3: 5.0, 4: -100.0}, "repetition_penalty": 1.8},
    {"frequency_penalty": 1.0, "presence_penalty": -2.0},
    {"min_tokens": 200, "stop_token_ids": range(100)},
]
EVEN_TOKENS = SimpleNamespace(allowed=lambda size: np.arange(size) % 2 == 0)


def sample_row(row, token=None, top_logprobs=None, grammar=None, **sampling):
    job = Job([3, 4, *range(60)], SamplingParams(seed=row, **sampling), [5, 5, *range(50, 99)])
    return SampleRow(row, Sequence(job, 1000, grammar), token, top_logprobs)


def sample_on_both(logits, make, team):
    got, want = ([make(row) for row in range(len(logits))] for _ in range(2))
    TorchSampler().sample(torch.tensor(logits, device=DEVICE), got)
    CpuSampler(team).sample(logits, want)
    return got, want


def random_logits(rows):
    return np.random.default_rng(0).standard_normal((rows, VOCABULARY), np.float32) * 2


@pytest.mark.parametrize("mix", [SETTINGS, SETTINGS[:1], SETTINGS[1:2]])
def test_the_same_seed_and_position_give_the_same_token(mix, team):
    def make(row):
        return sample_row(row, grammar=None if row % 7 else EVEN_TOKENS, **mix[row % len(mix)])

    got, want = sample_on_both(random_logits(500), make, team)
    assert [r.token for r in got] == [r.token for r in want]
    assert {r.token % 2 for r in got[::7]} == {0}


def test_scores_are_of_the_raw_logits_for_known_and_new_tokens(team):
    asked = [(9, 0), (None, 3), (0, None), (None, None), (200, 5), (None, 0)]
    logits = random_logits(len(asked))
    logprobs = torch.tensor(logits).log_softmax(1)
    got, want = sample_on_both(
        logits, lambda row: sample_row(row, *asked[row], **SETTINGS[7]), team
    )
    assert [r.token for r in got] == [r.token for r in want]
    assert [r.score is None for r in got] == [count is None for _, count in asked]
    for r in filter(lambda r: r.score, got):
        values, tokens = logprobs[r.index].topk(r.top_logprobs)
        assert r.score.logprob == pytest.approx(logprobs[r.index, r.token].item(), abs=1e-5)
        assert [token for token, _ in r.score.likeliest] == tokens.tolist()
        assert [value for _, value in r.score.likeliest] == pytest.approx(values.tolist(), abs=1e-5)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.5, "top_k": 3}])
def test_hopeless_logits_spoil_only_their_own_row(settings, team):
    logits = np.full((4, VOCABULARY), -np.inf, np.float32)
    logits[0, :2], logits[2, 39], logits[3, 5] = (np.nan, 1), 0, np.inf
    rows = [sample_row(row, None, 1, **settings) for row in range(4)]
    TorchSampler().sample(torch.tensor(logits, device=DEVICE), rows)
    assert [r.token for r in rows] == [None, None, 39, None]
