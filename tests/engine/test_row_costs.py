import random
from dataclasses import replace

import pytest

from serve_app.engine.core import Engine
from serve_app.engine.row_costs import RowCosts
from serve_app.engine.speculation import Speculator
from serve_app.types import Job, SamplingParams
from tests.support.fake_runner import FakeRunner, Knowing

FIRST = RowCosts(3, 0.1, 0.18, 16)


@pytest.mark.parametrize("true", [RowCosts(3, 0.04, 0.06, 16), RowCosts(3, 0.3, 0.5, 16)])
def test_costs_are_learned_through_noise_drift_and_pauses(true):
    costs, noise = replace(FIRST), random.Random(0)
    for step in range(3000):
        rows = noise.choice([1, 1, 1, 2, 2, 3, 4, 8])
        seconds = 0.01 * (1 + step / 1000) * true.of_step(rows) * noise.gauss(1, 0.04)
        costs.learn(rows, seconds + (step % 50 == 0))
    for rows in (2, 3, 8):
        assert costs.of_step(rows) == pytest.approx(true.of_step(rows), rel=0.08)


def test_steps_of_one_size_teach_nothing():
    costs = replace(FIRST)
    for seconds in (1, 2, 5):
        costs.learn(4, seconds)
    assert costs.of_step(9) == FIRST.of_step(9)


def test_an_engine_learns_that_rows_are_dear():
    class Dear(FakeRunner):
        now = 0.0

        def forward(self, batch):
            self.now += len(batch.tokens)
            return super().forward(batch)

    runner, costs = Dear(), replace(FIRST)
    engine = Engine(runner, 4, Speculator(Knowing([]), costs), clock=lambda: runner.now)
    for _ in range(40):
        for length in (2, 3, 4):  # so that the batch shrinks from step to step
            engine.add(Job([1], SamplingParams(length, temperature=0)))
        while not engine.idle:
            engine.step()
    assert costs.of_step(3) == pytest.approx(3, rel=0.2)
