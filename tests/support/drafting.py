"""Engines that speculate, on fake runners."""

from serve_app.engine.core import Engine
from serve_app.engine.draft_model import ModelDrafter
from serve_app.engine.speculation import RowCosts, Speculator
from tests.support.fake_runner import FakeRunner, next_token

FREE, CPU = RowCosts(64, 0, 0, 64), RowCosts(3, 0.1, 0.18, 16)


def make(drafter=None, costs=FREE, rule=next_token, max_batch=32, **sizes):
    runner = FakeRunner(**sizes)
    runner.next_token = rule
    return Engine(runner, max_batch, drafter and Speculator(drafter, costs))


def draft_model(rule=next_token, cost=0.01, **sizes):
    return ModelDrafter(make(rule=rule, **sizes).runner, 8, cost)
