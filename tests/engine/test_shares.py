from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.core import Engine
from tests.support.fake_runner import FakeRunner, continuation
from tests.support.models import job


def add(engine, tenant, prompt, max_tokens=20):
    return engine.add(replace(job(prompt, max_tokens=max_tokens), tenant=tenant))


def step(engine, times):
    for _ in range(times):
        engine.step()


def running(engine):
    return Counter(sequence.job.tenant for sequence in engine.scheduler.running)


def check_that_all_finish_unchanged(engine, sequences):
    for _ in range(2000):
        if engine.idle:
            break
        engine.step()
    for sequence in sequences:
        prompt, count = sequence.job.prompt, sequence.sampling.max_tokens
        assert sequence.report().tokens == continuation(prompt, count)


def test_the_newest_of_a_key_that_has_every_slot_gives_way_and_loses_no_token():
    engine = Engine(FakeRunner(), 4)
    many = [add(engine, "a", [number]) for number in range(4)]
    step(engine, 5)
    modest = add(engine, "b", [5, 6], max_tokens=9)
    step(engine, 3)
    assert modest.progress.tokens and engine.scheduler.waiting == many[-1:]
    check_that_all_finish_unchanged(engine, [*many, modest])


def test_keys_that_all_want_more_settle_on_equal_shares():
    engine = Engine(FakeRunner(block_count=256), 6)
    sequences = []
    for tenant in "abc":
        sequences += [add(engine, tenant, [number], max_tokens=60) for number in range(6)]
        step(engine, 8)
    settled = list(engine.scheduler.running)
    step(engine, 8)
    assert running(engine) == {"a": 2, "b": 2, "c": 2} and engine.scheduler.running == settled
    check_that_all_finish_unchanged(engine, sequences)


def test_a_key_that_has_all_the_blocks_gives_way_too():
    engine = Engine(FakeRunner(block_count=16, max_step_tokens=64), 8)
    many = [add(engine, "a", [number] * 13, max_tokens=30) for number in range(4)]
    step(engine, 1)
    modest = add(engine, "b", [7] * 20, max_tokens=2)
    step(engine, 3)
    assert modest.progress.tokens
    check_that_all_finish_unchanged(engine, [*many, modest])


def test_a_prompt_that_fits_does_not_wait_behind_a_busier_keys_that_does_not():
    engine = Engine(FakeRunner(block_count=16, max_step_tokens=64), 8)
    large = [add(engine, "a", [number] * 37, max_tokens=12) for number in range(2)]
    step(engine, 1)
    modest = add(engine, "b", [7], max_tokens=2)
    step(engine, 3)
    assert modest.progress.tokens
    check_that_all_finish_unchanged(engine, [*large, modest])


def test_nothing_is_preempted_in_vain():
    engine = Engine(FakeRunner(block_count=16, max_step_tokens=64), 8)
    many = [add(engine, "a", [1] * 33, max_tokens=12) for _ in range(3)]  # they share 8 blocks
    step(engine, 4)
    preempted = []
    engine.scheduler.preempt = preempted.append
    large = add(engine, "b", [7] * 40, max_tokens=2)
    step(engine, 2)
    assert running(engine) == {"a": 3} and not preempted
    del engine.scheduler.preempt
    check_that_all_finish_unchanged(engine, [*many, large])


def test_a_prompt_does_not_wait_for_all_those_of_a_busier_key():
    engine = Engine(FakeRunner(block_count=256, max_step_tokens=16), 32)
    for number in range(8):
        add(engine, "a", [number] * 32)
    step(engine, 1)
    modest = add(engine, "b", [1, 2] * 16)
    step(engine, 6)  # alone it takes 2, and the others 16
    assert modest.progress.tokens


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("aaabc"), st.integers(1, 24), st.integers(0, 3))))
def test_no_answer_changes_whoever_gives_way(arrivals):
    engine = Engine(FakeRunner(block_count=20), 4)
    sequences = []
    for tenant, length, steps in arrivals:
        sequences.append(add(engine, tenant, [length % 3] * length, max_tokens=12))
        step(engine, steps)
    check_that_all_finish_unchanged(engine, sequences)
