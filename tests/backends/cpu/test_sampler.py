import numpy as np
import pytest
import torch
import transformers

from serve_app.backends.cpu.sampler import CpuSampler, penalize, score
from serve_app.engine.draws import uniform
from serve_app.engine.sampling import NO_TOKEN
from serve_app.engine.sequence import Sequence
from tests.support.models import job


def sequence(prompt=(0,), generated=(), **sampling):
    return Sequence(job(prompt, generated, **sampling), 100)


LOGITS = np.random.default_rng(0).standard_normal(203, np.float32) * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 7},
        {"temperature": 1.5, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 1.0, "top_k": 1000, "top_p": 0.999},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
    ],
)
def test_each_draw_lands_where_transformers_distribution_puts_it(settings, team):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(LOGITS)[None]
    for name, value in settings.items():
        scores = warpers[name](value)(None, scores)
    edges = scores[0].double().softmax(0).cumsum(0).numpy()
    seeds = range(2000)
    tokens = CpuSampler(team).choose(
        np.tile(LOGITS, (len(seeds), 1)), [sequence(seed=seed, **settings) for seed in seeds]
    )
    assert tokens == np.searchsorted(edges, [uniform(seed, 1) for seed in seeds]).tolist()


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1, "top_p": 0}, {"temperature": 2, "top_k": 1}]
)
def test_greedy(settings, team):
    assert CpuSampler(team).choose(LOGITS[None].copy(), [sequence(**settings)]) == [LOGITS.argmax()]


@pytest.mark.parametrize("temperature", [0, 1])
def test_hopeless_logits_spoil_only_their_own_row(temperature, team):
    logits = np.full((4, 40), -np.inf, np.float32)
    logits[0, :2], logits[2, 39], logits[3, 5] = (np.nan, 1), 0, np.inf
    sequences = [sequence(temperature=temperature)] * 4
    assert CpuSampler(team).choose(logits, sequences) == [NO_TOKEN, NO_TOKEN, 39, NO_TOKEN]


def test_repetition_penalty_matches_transformers():
    row = LOGITS.copy()
    penalize(row, sequence([3, 4, 4], [9, 3], repetition_penalty=1.3))
    processor = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    want = processor(torch.tensor([[3, 4, 4, 9, 3]]), torch.tensor(LOGITS)[None])[0]
    np.testing.assert_allclose(row, want, rtol=1e-6)


def test_bias_and_openai_penalties_count_only_the_answer():
    row = np.zeros(5, np.float32)
    settings = {"frequency_penalty": 0.5, "presence_penalty": 0.25, "logit_bias": {4: 7.0}}
    penalize(row, sequence([0], [1, 1, 2], **settings))
    assert row.tolist() == [0, -1.25, -0.75, 0, 7]


@pytest.mark.parametrize(("generated", "logit"), [([1], -np.inf), ([1, 1], 0)])
def test_min_tokens_holds_back_stop_tokens(generated, logit):
    row = np.zeros(3, np.float32)
    penalize(row, sequence([0], generated, min_tokens=2, stop_token_ids=[2]))
    assert row.tolist() == [0, 0, logit]


def test_scores_match_torch():
    want = torch.tensor(LOGITS).log_softmax(0)
    got = score(LOGITS, 17, 3)
    assert got.logprob == pytest.approx(want[17].item(), abs=1e-5)
    assert [token for token, _ in got.likeliest] == want.topk(3).indices.tolist()
