"""An error in one sequence fails only that sequence."""

from types import SimpleNamespace

import numpy as np
import pytest

from serve_app.engine.core import Engine
from serve_app.engine.sampler import Sampler
from serve_app.engine.speculation import RowCosts, Speculator
from tests.support.fake_runner import FakeRunner, Knowing, continuation
from tests.support.models import finish, job

PROMPTS = [[1, 2, 3] * 3, [4], [5, 6], [7] * 5, [2, 2]]
ANSWERS = [continuation(prompt, 9) for prompt in PROMPTS]
TEXTS = [prompt + answer for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]


class Faulty(FakeRunner):
    """Fails after it has written to the cache. With caches of its own, it can repeat nothing."""

    def __init__(self, is_bad, shares_blocks=True):
        super().__init__()
        self.is_bad, self.shares_blocks = is_bad, shares_blocks

    def forward(self, batch):
        for chunk in [] if self.shares_blocks else batch:
            assert chunk.state.get("end", 0) == chunk.start
            chunk.state["end"] = chunk.start + len(chunk.tokens)
        logits = super().forward(batch)
        if any(map(self.is_bad, batch)):
            raise IndexError("a secret")
        return logits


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
def test_in_the_runner(failing, position, kind, team, caplog):
    def is_bad(chunk):
        reaches = chunk.start + len(chunk.tokens) > position
        return reaches and PROMPTS.index(chunk.job.prompt) in failing

    speculator = Speculator(Knowing(TEXTS), RowCosts(16, 0, 0, 16)) if kind == "drafts" else None
    check(Engine(Faulty(is_bad, kind != "own caches"), Sampler(team), 8, speculator), failing)
    assert caplog.text.count("IndexError: a secret") == len(failing)


@pytest.mark.parametrize("method", ["allowed", "advance"])
def test_in_a_grammar(method, team):
    grammar = SimpleNamespace(error=None, allowed=lambda size: np.ones(size, bool))
    setattr(grammar, method, lambda _: 1 / 0)
    check(Engine(FakeRunner(), Sampler(team), 8), {1}, grammar)


def test_a_failure_that_does_not_come_again_costs_nobody(team):
    runner = Faulty(lambda chunk: len(runner.steps) == 3)
    check(Engine(runner, Sampler(team), 8), set())


@pytest.mark.parametrize("texts", [TEXTS, None], ids=["in the runner", "in the drafter"])
def test_a_failure_of_drafts_costs_nobody(texts, team):
    runner = Faulty(lambda chunk: chunk.logits > 1)
    speculator = Speculator(Knowing(texts), RowCosts(16, 0, 0, 16))
    check(Engine(runner, Sampler(team), 8, speculator), set())
