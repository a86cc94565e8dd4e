"""An error in one sequence fails only that sequence, and a model that fails on all fails none."""

from types import SimpleNamespace

import numpy as np
import pytest

from serve_app.engine.core import Engine
from serve_app.engine.self_test import ModelFailedError
from serve_app.engine.speculation import Speculator
from tests.support.drafting import FixedCosts
from tests.support.fake_runner import (
    OWN_CACHES,
    PAGED,
    FakeRunner,
    Knowing,
    continuation,
    overlapping,
    spans,
)
from tests.support.models import finish, job

PROMPTS = [[1, 2, 3] * 3, [4], [5, 6], [7] * 5, [2, 2]]
ANSWERS = [continuation(prompt, 9) for prompt in PROMPTS]
TEXTS = [prompt + answer for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]


class Faulty(FakeRunner):
    """Fails after it has written to the cache. With caches of its own, it can repeat nothing."""

    def __init__(self, is_bad, cache_spec=PAGED, error=IndexError):
        super().__init__()
        self.is_bad, self.cache_spec, self.error = is_bad, cache_spec, error
        self.lengths = {}

    def forward(self, batch):
        if self.cache_spec is OWN_CACHES:
            for sequence, (start, count) in zip(batch.sequence_ids, spans(batch), strict=True):
                assert self.lengths.get(sequence, 0) == start
                self.lengths[sequence] = start + count
        logits = super().forward(batch)
        if not self.is_bad(batch):
            return logits
        if self.error:
            raise self.error("a secret")
        return logits * np.nan

    def release(self, sequence_id):
        self.lengths.pop(sequence_id, None)


@pytest.fixture(params=["waiting", "overlapping"])
def make(request):
    def make(runner, speculator=None):
        overlaps = request.param == "overlapping"
        return Engine(overlapping(runner) if overlaps else runner, 8, speculator)

    return make


def check(engine, failing, grammar=None):
    jobs = (job(prompt, max_tokens=9) for prompt in PROMPTS)
    sequences = [engine.add(j, grammar if i in failing else None) for i, j in enumerate(jobs)]
    finish(engine)
    for index, sequence in enumerate(sequences):
        if index in failing:
            assert str(sequence.progress.error) == "The model failed on this request."
        else:
            assert (sequence.progress.tokens, sequence.progress.error) == (ANSWERS[index], None)
    assert engine.scheduler.pool.held == 0


@pytest.mark.parametrize("kind", ["blocks", "own caches", "drafts"])
@pytest.mark.parametrize("position", [0, 9])
@pytest.mark.parametrize("failing", [{0}, {2}, {2, 4}])
def test_in_the_runner(failing, position, kind, caplog, make):
    def is_bad(batch):
        reaching = batch.row_sequences[batch.positions >= position]
        return failing & set(batch.sequence_ids[reaching])

    speculator = Speculator(Knowing(TEXTS), FixedCosts(16, 0, 0, 16)) if kind == "drafts" else None
    runner = Faulty(is_bad, OWN_CACHES if kind == "own caches" else PAGED)
    check(make(runner, speculator), failing)
    assert caplog.text.count("IndexError: a secret") == len(failing)
    assert runner.lengths == {}


@pytest.mark.parametrize("method", ["allowed", "advance"])
def test_in_a_grammar(method, make):
    grammar = SimpleNamespace(error=None, allowed=lambda size: np.ones(size, bool))
    setattr(grammar, method, lambda _: 1 / 0)
    check(make(FakeRunner()), {1}, grammar)


def test_a_failure_that_does_not_come_again_costs_nobody(make):
    runner = Faulty(lambda batch: len(runner.steps) == 3)
    check(make(runner), set())


@pytest.mark.parametrize("texts", [TEXTS, None], ids=["in the runner", "in the drafter"])
def test_a_failure_of_drafts_costs_nobody(texts, make):
    runner = Faulty(lambda batch: len(batch.logit_rows) > len(batch.sequence_ids))
    check(make(runner, Speculator(Knowing(texts), FixedCosts(16, 0, 0, 16))), set())


@pytest.mark.parametrize("cache_spec", [PAGED, OWN_CACHES], ids=["paged", "own caches"])
@pytest.mark.parametrize("error", [RuntimeError, MemoryError, None], ids=["raises", "full", "NaN"])
@pytest.mark.parametrize("streams", [1, 5])
def test_a_model_that_fails_on_everything_is_blamed_and_no_request_is(
    streams, error, cache_spec, make
):
    runner = Faulty(lambda batch: len(runner.steps) > 3, cache_spec, error)
    engine = make(runner)
    sequences = [engine.add(job(prompt, max_tokens=9)) for prompt in PROMPTS[:streams]]
    with pytest.raises(ModelFailedError, match="a secret" if error else "not finite"):
        finish(engine)
    for sequence, answer in zip(sequences, ANSWERS, strict=False):
        assert sequence.progress.error is None
        assert sequence.progress.tokens == answer[: len(sequence.progress.tokens)]


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_so_is_one_that_fails_in_only_one_phase(phase, make):
    runner = Faulty(lambda batch: (len(batch.tokens) == 1) == (phase == "decode"))
    with pytest.raises(ModelFailedError):
        finish(make(runner), job(PROMPTS[0], max_tokens=3))


def test_a_request_that_gives_nan_fails_alone_and_leaves_no_prefix(make):
    runner = Faulty(lambda batch: 7 in batch.tokens, error=None)
    engine = make(runner)
    [failed] = finish(engine, job([1, 1, 1, 7, 1], max_tokens=1))
    runner.is_bad = lambda batch: False
    [served] = finish(engine, job([1, 1, 1, 7, 1], max_tokens=1))
    assert str(failed.error) == "The model's logits allow no token."
    assert (served.error, served.cached_tokens) == (None, 0)


def test_only_a_job_that_generates_needs_room_past_its_prompt(make):
    full = [1] * 64
    scoring, generating = (
        job(full, task=task, logprobs=0, score_prompt=True) for task in ("score", "generate")
    )
    scored, refused, short = finish(
        make(FakeRunner()), scoring, generating, job([1, 2], task="score")
    )
    assert (len(scored.prompt_scores), scored.tokens, scored.finish_reason) == (63, [], "length")
    assert refused.error.code == "context_length_exceeded"
    assert (short.tokens, short.finish_reason) == ([], "length")
