"""Threads that run one kernel together.

A kernel begins with `start_helpers(worker)`, and every thread then runs all of it. A stage of it is
a loop, `while claim(worker, items)`, that hands out items to whoever asks and ends once all are
done. So a thread that starts late, or loses its core between items, holds nobody up.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from numpy.typing import NDArray

from serve_app.kernels.cpu import saved_call, sync
from serve_app.kernels.cpu.emit import address
from serve_app.kernels.cpu.jit import inlined, kernel, routine

# One thread's view of a launch, indexed by the constants below.
Worker: TypeAlias = NDArray[np.int64]
START, STOP, THREAD, _THREADS, _INBOX, _SHARED, _STAGE_START, _LAP_START, _AWAY = range(9)

_SPINS = 3000  # about 0.1 ms; then sleep, so that a preempted thread can have this core
_MOST_AWAY_NS = 4_000_000  # in one launch; beyond that, who wants the core is not just passing by
# A launch's memory is in rows that share no cache line: one for each worker, then the shared part.
_ROW_WORDS = 16
_ROW_BYTES = 8 * _ROW_WORDS
# Byte offsets in the shared part: the counts of items that are claimed and done, and of helpers
# that have yet to end; and the call. Threads that wait for one count would keep taking its cache
# line from those that change another.
_CLAIMED, _DONE, _BUSY, _CALL = range(0, 4 * _ROW_BYTES, _ROW_BYTES)
_SHARED_ROWS = (_CALL + 8 * saved_call.WORDS) // _ROW_BYTES
_CLOSED = 2**62  # as the first two counts, it leaves no item to claim or to wait for
# A helper's inbox has the address of its next `Worker`, or 0; and then the lock that it sleeps on.
_LOCK = 8
_DISMISSED = -1


class _Launch(NamedTuple):
    """All that a late helper may still read."""

    shared: NDArray[np.int64]
    args: tuple[Any, ...]

    @property
    def has_ended(self) -> bool:
        return not self.shared[_BUSY // _ROW_BYTES, 0]


class Team:
    """The threads that run kernels: the calling one, and `size - 1` helpers.

    One thread at a time may call `run`.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._launches: deque[_Launch] = deque()
        self._workers = np.zeros((size, _ROW_WORDS), np.int64)
        self._workers[:, THREAD] = range(size)
        for worker in self._workers[1:]:
            worker[_INBOX] = self._hire()

    def _hire(self) -> int:
        """Start a helper, and return the address of its inbox."""
        inbox = np.zeros(_ROW_WORDS, np.int64)
        inbox[_LOCK // 8] = sync.new_held_lock()
        _compile_helper()
        args = inbox, self._launches
        threading.Thread(target=_help, args=args, name="kernels", daemon=True).start()
        # Not at exit, when the helper would wake into code that is being unloaded.
        weakref.finalize(self, _dismiss, inbox).atexit = False
        return inbox.ctypes.data

    def run(self, kernel: Callable[..., None], *args: Any, alone: bool = False) -> None:
        """Call `kernel(worker, *args)` on every thread, and return when its work is done."""
        size = 1 if alone else self.size
        # Fresh, since a late helper may still look at the last launch's.
        state = np.zeros((size + _SHARED_ROWS, _ROW_WORDS), np.int64)
        workers, shared = state[:size], state[size:]
        workers[:] = self._workers[:size]
        workers[:, _THREADS] = size
        workers[:, _SHARED] = shared.ctypes.data
        workers[0, _LAP_START] = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self._launches.append(_Launch(shared, args))
        kernel(workers[0], *args)
        # The caller may now change the arguments, and a late helper would see other stages in them.
        shared[: _BUSY // _ROW_BYTES] = _CLOSED
        self._forget_ended()

    def wait(self) -> None:
        """Until the helpers are idle, and so the last launch's arguments can be freed."""
        while self._launches:
            time.sleep(0)
            self._forget_ended()

    def _forget_ended(self) -> None:
        while self._launches and self._launches[0].has_ended:
            self._launches.popleft()


@cache
def _compile_helper() -> None:
    """Now, and not on a helper's thread or in the garbage collector."""
    functions: list[Any] = [_run_launches, _dismiss]
    for function in functions:
        function.compile((numba.int64[::1],))


def _help(inbox: NDArray[np.int64], launches: deque[_Launch]) -> None:
    """It keeps `launches` alive, since it may still be in one when its team has gone."""
    _run_launches(inbox)


@kernel
def _run_launches(inbox: NDArray[np.int64]) -> None:
    while True:
        sync.acquire(inbox[_LOCK // 8])
        worker = sync.exchange(address(inbox), 0)
        if worker == _DISMISSED:
            return
        shared = sync.read(worker + 8 * _SHARED)
        saved_call.repeat_call(shared + _CALL, worker)
        sync.add(shared + _BUSY, -1)


@kernel
def _dismiss(inbox: NDArray[np.int64]) -> None:
    _post(address(inbox), _DISMISSED)


@routine
def _post(inbox: int, worker: int) -> None:
    unread = sync.exchange(inbox, worker)
    if unread:  # the helper has been woken already, and has missed a whole launch
        sync.add(sync.read(unread + 8 * _SHARED) + _BUSY, -1)
    else:
        sync.release(sync.read(inbox + _LOCK))


@inlined
def start_helpers(worker: Worker) -> None:
    """Have the team's other threads run the kernel that this stands in."""
    if worker[THREAD] == 0 and worker[_THREADS] > 1:
        saved_call.save_call(worker[_SHARED] + _CALL)
        sync.add(worker[_SHARED] + _BUSY, worker[_THREADS] - 1)
        for thread in range(1, worker[_THREADS]):
            helper = address(worker) + thread * _ROW_BYTES
            _post(sync.read(helper + 8 * _INBOX), helper)


@routine
def claim(worker: Worker, items: int) -> bool:
    """Report this thread's last span done and take the next, `worker[START]:worker[STOP]`.

    Returns False once every item of the stage is done, by whichever thread.
    """
    counters = worker[_SHARED]
    first = worker[_STAGE_START]
    end = first + items
    if worker[STOP]:
        sync.add(counters + _DONE, worker[STOP] - worker[START])
    taken = sync.read(counters + _CLAIMED)
    while taken < end:
        # Long spans first, for streaming reads; short ones last, so that threads end together.
        span = max(1, (end - taken) // (2 * worker[_THREADS] - 1))
        if sync.swap(counters + _CLAIMED, taken, taken + span):
            worker[START] = taken - first
            worker[STOP] = taken - first + span
            return True
        taken = sync.read(counters + _CLAIMED)
    if worker[STOP]:
        _offer_core(worker)
    waits = 0
    while sync.read(counters + _DONE) < end:
        waits += 1
        if waits < _SPINS:
            sync.pause()
        else:
            sync.sleep(30)
    worker[STOP] = 0
    worker[_STAGE_START] = end
    return False


@routine
def _offer_core(worker: Worker) -> None:
    """Let others run now, while no thread depends on this one, and not in the middle of a span."""
    if worker[_THREADS] > 1 and worker[_AWAY] < _MOST_AWAY_NS:
        before = sync.clock()
        sync.give_way()
        worker[_AWAY] += sync.clock() - before


@routine
def lap(worker: Worker, nanoseconds: NDArray[np.int64], part: int) -> None:
    """Charge the time since the last lap to `part`, for benchmarks."""
    if worker[THREAD] == 0:
        now = sync.clock()
        nanoseconds[part] += now - worker[_LAP_START]
        worker[_LAP_START] = now
