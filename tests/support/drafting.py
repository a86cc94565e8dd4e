"""Engines that speculate, on fake runners."""

from serve_app.engine.core import Engine
from serve_app.engine.draft_model import ModelDrafter
from serve_app.engine.row_costs import RowCosts
from serve_app.engine.speculation import Speculator
from tests.support.fake_runner import FakeRunner, next_token


class FixedCosts(RowCosts):
    """So that no test depends on the time that a step takes."""

    def learn(self, rows, seconds):
        pass


FREE, CPU = FixedCosts(64, 0, 0, 64), FixedCosts(3, 0.1, 0.18, 16)


def make(drafter=None, costs=FREE, rule=next_token, max_batch=32, **sizes):
    runner = FakeRunner(**sizes)
    runner.next_token = rule
    return Engine(runner, max_batch, drafter and Speculator(drafter, costs))


def draft_model(rule=next_token, cost=0.01, **sizes):
    return ModelDrafter(make(rule=rule, **sizes).runner, 8, cost)
