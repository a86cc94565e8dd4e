import threading

import numba
import numpy as np

from serve_app.kernels.cpu.team import START, STOP, THREAD, Team, claim


@numba.njit(nogil=True)
def count_visits(worker, stages, visits):
    for stage in range(stages[0]):
        while claim(worker, visits.shape[1]):
            visits[stage, worker[START] : worker[STOP]] += 1


def test_a_late_helper_does_nothing_even_if_the_arguments_have_changed():
    may_start = threading.Event()
    has_ended = threading.Event()

    def kernel(worker, *args):
        if worker[THREAD] == 0:
            return count_visits(worker, *args)
        may_start.wait()
        count_visits(worker, *args)
        has_ended.set()

    stages = np.array([1])
    visits = np.zeros((2, 5), np.int64)
    Team(2).run(kernel, stages, visits)
    stages[0] = 2  # as when the next step has a LoRA adapter
    may_start.set()
    assert has_ended.wait(60)
    assert visits.tolist() == [[1] * 5, [0] * 5]
