"""An engine that launches a step before it collects the last gives what one that waits gives."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.batch import NO_STATES
from serve_app.engine.cache_spec import EMPTY_STATE, CacheSpec
from serve_app.engine.core import Engine
from serve_app.engine.ngrams import NgramDrafter
from serve_app.engine.speculation import Speculator
from tests.engine.test_windows import WindowedRunner
from tests.support.drafting import FixedCosts
from tests.support.fake_runner import (
    BLOCK_SIZE,
    PAGED,
    VOCABULARY,
    FakeRunner,
    Knowing,
    continuation,
    overlapping,
    spans,
)
from tests.support.models import finish, job

FREE_ROWS = FixedCosts(16, 0, 0, 16)


class NoRepeats:
    """A grammar whose mask depends on the newest token, and which ends at a 6."""

    error = None

    def __init__(self, last=None):
        self.last = last

    @property
    def complete(self):
        return self.last == 6

    def allowed(self, vocabulary):
        return np.arange(vocabulary) != self.last

    def advance(self, token):
        self.last = token

    def fork(self):
        return NoRepeats(self.last)


class RecurrentRunner(FakeRunner):
    """Its state is a hash of the tokens so far, which must be that of those in its blocks."""

    def __init__(self, slots):
        super().__init__()
        self.cache_spec = replace(PAGED, can_undo_step=False, state_layers=1, state_slots=slots)
        self.states = {EMPTY_STATE: 0}

    def forward(self, batch):
        logits = super().forward(batch)
        written = {}
        for index, rows in enumerate(batch.row_ranges):
            read, write = batch.state_slots[index]
            if (read, write) != NO_STATES:
                written[write] = zlib.crc32(bytes(batch.tokens[rows].tolist()), self.states[read])
                context = self.cache[batch.block_tables[index]].ravel()[: batch.lengths[index]]
                assert written[write] == zlib.crc32(bytes(context))
        self.states |= written
        return logits


class LongRopeRunner(FakeRunner):
    """Its answers change once a sequence is long."""

    cache_spec = CacheSpec((), BLOCK_SIZE, short_context=10)

    def forward(self, batch):
        logits = super().forward(batch)
        is_long = batch.long_ropes[batch.row_sequences[batch.logit_rows], None]
        return np.where(is_long, np.roll(logits, 1, 1), logits)


RUNNERS = {
    "roomy": FakeRunner,
    "cramped": lambda: FakeRunner(block_count=8, max_step_tokens=5),
    "windows": lambda: WindowedRunner(window_blocks=7),
    "states": lambda: RecurrentRunner(slots=9),
    "long rope": LongRopeRunner,
}

prompts = st.lists(st.sampled_from([[0] * 3, [1, 2, 1, 2], [0]]), min_size=1, max_size=4).map(
    lambda runs: [token for run in runs for token in run]
)
samplings = st.fixed_dictionaries(
    {"max_tokens": st.integers(0, 14)},
    optional={
        "temperature": st.just(0.4),
        "repetition_penalty": st.just(3.0),
        "frequency_penalty": st.just(0.6),
        "min_tokens": st.integers(0, 8),
        "stop_token_ids": st.just([3]),
        "logprobs": st.just(2),
        "score_prompt": st.just(True),
    },
)
actions = st.one_of(
    st.tuples(st.just("add"), prompts, samplings, st.booleans()),
    st.tuples(st.just("add"), prompts, st.just({"max_tokens": 14}), st.just(False)),
    st.tuples(st.just("cancel"), st.integers(0, 20)),
    st.tuples(st.just("preempt"), st.integers(0, 20)),
    st.tuples(st.just("step"), st.integers(1, 6)),
)


def outcome(progress):
    scores = progress.scores, progress.prompt_scores
    return progress.tokens, scores, progress.finish_reason, progress.error


def play(engine, script):
    """Returns the sequences that were not cancelled."""
    live = []
    for action, *args in script:
        if action == "add":
            prompt, sampling, has_grammar = args
            live.append(engine.add(job(prompt, **sampling), NoRepeats() if has_grammar else None))
        elif action == "cancel" and live:
            engine.cancel(live.pop(args[0] % len(live)))
        elif action == "preempt" and (running := engine.scheduler.running):
            engine.scheduler.preempt(running[args[0] % len(running)])
        elif action == "step":
            for _ in range(args[0]):
                engine.step()
    for _ in range(1000):
        if engine.idle:
            return live
        engine.step()
    raise AssertionError("it makes no progress")


@pytest.mark.parametrize("kind", RUNNERS)
@settings(max_examples=40)
@given(script=st.lists(actions, min_size=4, max_size=20), drafts=st.booleans())
def test_any_arrivals_stops_cancels_and_preemptions_give_the_same_answers(kind, script, drafts):
    runner = overlapping(RUNNERS[kind]())
    drafts = drafts and runner.cache_spec.can_undo_step
    engine = Engine(
        runner, 4, Speculator(NgramDrafter(), FixedCosts(1, 0, 0.3, 8)) if drafts else None
    )
    retried = []
    engine.scheduler.rewind = lambda: retried.append(True)  # which would hide a wrong step
    got = play(engine, script)
    want = play(Engine(RUNNERS[kind](), 4), script)
    assert [outcome(s.progress) for s in got] == [outcome(s.progress) for s in want]
    assert not retried
    assert not any(sequence.progress.error for sequence in got)
    scheduler = engine.scheduler
    assert scheduler.pool.held == 0
    assert not scheduler.windows or scheduler.windows.pool.held == 0
    assert not scheduler.states or scheduler.states._pool.held == 0


@pytest.mark.parametrize("kind", ["roomy", "windows", "states"])
def test_every_token_but_the_last_is_used_before_the_host_reads_it(kind):
    runner = overlapping(RUNNERS[kind]())
    answers = finish(Engine(runner, 4), job([1, 2], max_tokens=9), job([3], max_tokens=9))
    assert [a.tokens for a in answers] == [continuation([1, 2], 9), continuation([3], 9)]
    assert (len(runner.steps), runner.unread_tokens) == (9, 2 * 8)


def test_a_stop_token_wastes_one_row_whose_block_is_not_published():
    prompt = [1, 2]
    first, stop = continuation(prompt, 2)
    engine = Engine(overlapping(FakeRunner()), 4)
    [answer] = finish(engine, job(prompt, stop_token_ids=[stop]))
    assert (answer.tokens, answer.finish_reason) == ([first, stop], "stop")
    assert engine.runner.steps == [[(0, 2)], [(2, 1)], [(3, 1)]]
    [later] = finish(engine, job([*prompt, first, stop, 0], max_tokens=1))
    assert later.cached_tokens == 0


def test_prompts_that_arrive_together_still_compute_what_they_share_once():
    engine = Engine(overlapping(FakeRunner()), 4)
    finish(engine, *(job([2] * 32 + [i], max_tokens=1) for i in range(3)))
    assert sum(size for chunks in engine.runner.steps for _, size in chunks) == 32 + 3


def test_a_likely_draft_is_waited_for():
    text = [1, 2, *continuation([1, 2], 12)]
    engine = Engine(overlapping(FakeRunner()), 4, Speculator(Knowing([text], {5}), FREE_ROWS))
    [answer] = finish(engine, job([1, 2], max_tokens=12))
    assert answer.tokens == text[2:]
    assert engine.runner.steps == [[(0, 2)], [(2, 7)], [(5, 7)], [(12, 1)]]


@pytest.mark.parametrize("kind", ["roomy", "windows", "states"])
@pytest.mark.parametrize("stage", ["forward", "launch", "wait"])
@pytest.mark.parametrize("error", [RuntimeError, MemoryError])
def test_a_failure_in_flight_costs_nobody(kind, stage, error):
    runner = overlapping(RUNNERS[kind]())
    calls = []

    def failing_once(function):
        def call(*args):
            result = function(*args)
            calls.append(stage)
            if len(calls) == 4:
                raise error
            return result

        return call

    launch = runner.sampler.launch
    if stage == "forward":
        runner.forward = failing_once(runner.forward)
    elif stage == "launch":
        runner.sampler.launch = failing_once(launch)
    else:
        runner.sampler.launch = lambda *a: (p := launch(*a))._replace(wait=failing_once(p.wait))
    answers = finish(Engine(runner, 4), job([1, 2], max_tokens=9), job([3], max_tokens=9))
    assert len(calls) > 4
    assert [a.tokens for a in answers] == [continuation([1, 2], 9), continuation([3], 9)]


@pytest.mark.parametrize("kind", ["roomy", "states"])
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_row_of_nan_in_flight_fails_only_its_own_sequence(kind, culprit):
    runner = RUNNERS[kind]()
    forward = runner.forward

    def spoiling(batch):
        logits = forward(batch)
        if len(batch.sequence_ids) == 3 and spans(batch)[culprit] == (5, 1):
            logits[culprit] = np.nan
        return logits

    runner.forward = spoiling
    all_prompts = [[token] * 2 for token in range(VOCABULARY - 3, VOCABULARY)]
    answers = finish(Engine(overlapping(runner), 4), *(job(p, max_tokens=9) for p in all_prompts))
    assert str(answers.pop(culprit).error) == "The model's logits allow no token."
    del all_prompts[culprit]
    assert [a.tokens for a in answers] == [continuation(prompt, 9) for prompt in all_prompts]
