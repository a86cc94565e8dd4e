import gc
import threading
import weakref

import numba
import numpy as np
import pytest

from serve_app.kernels.cpu import sync
from serve_app.kernels.cpu.emit import address
from serve_app.kernels.cpu.team import START, STOP, THREAD, Team, claim, start_helpers

compiled = numba.njit(nogil=True, _nrt=False)


@compiled
def count_visits(worker, stages, visits):
    start_helpers(worker)
    for stage in range(stages[0]):
        while claim(worker, visits.shape[1]):
            for item in range(worker[START], worker[STOP]):
                visits[stage, item] += 1


@compiled
def visit_once_open(worker, gate, stages, visits):
    """A helper says in `gate[0]` that it has come, and then waits for `gate[1]`."""
    start_helpers(worker)
    sync.add(address(gate), worker[THREAD])
    while not sync.read(address(gate[worker[THREAD] :])):
        sync.sleep(100)
    for stage in range(stages[0]):
        while claim(worker, visits.shape[1]):
            for item in range(worker[START], worker[STOP]):
                visits[stage, item] += 1


@compiled
def note_arguments(worker, flag, pair, number, seen):
    start_helpers(worker)
    seen[worker[THREAD]] = flag + pair[0][1, 2] + pair[1] + number


def helpers():
    return {thread for thread in threading.enumerate() if thread.name == "kernels"}


@pytest.mark.parametrize("size", [1, 2, 32])
def test_every_item_is_done_once(size):
    team = Team(size)
    visits = np.zeros((50, 77), np.int64)
    for _ in range(20):
        team.run(count_visits, np.array([50]), visits)
    team.wait()
    assert (visits == 20).all()


def test_every_thread_gets_the_arguments():
    team = Team(5)
    seen = np.zeros(5)
    team.run(note_arguments, True, (np.arange(24).reshape(4, 6)[::2, ::2], 100), 0.5, seen)
    team.wait()
    assert seen.tolist() == [1 + 16 + 100 + 0.5] * 5


def test_a_late_helper_does_nothing_even_if_the_arguments_have_changed():
    team = Team(2)
    gate, stages, visits = np.array([0, 0]), np.array([1]), np.zeros((2, 5), np.int64)
    team.run(visit_once_open, gate, stages, visits)
    stages[0] = 2  # as when the next step has a LoRA adapter
    gate[1] = 1
    team.wait()
    assert visits.tolist() == [[1] * 5, [0] * 5]


def test_launches_go_on_without_a_helper_that_is_held_up():
    team = Team(2)
    gate, stages, visits = np.array([0, 0]), np.array([1]), np.zeros((1, 5), np.int64)
    team.run(visit_once_open, gate, stages, visits)
    for _ in range(3):
        team.run(count_visits, stages, visits)
    gate[1] = 1
    team.wait()
    assert visits.tolist() == [[4] * 5]


def test_arguments_live_as_long_as_a_helper_may_read_them_and_helpers_end_with_their_team():
    others = helpers()
    team = Team(2)
    [helper] = helpers() - others
    gate = np.array([0, 0])
    alive = weakref.ref(gate)
    team.run(visit_once_open, gate, np.array([0]), np.zeros((1, 1), np.int64))
    del team, gate
    gc.collect()
    alive()[1] = 1
    helper.join(60)
    assert not helper.is_alive()
    assert alive() is None
