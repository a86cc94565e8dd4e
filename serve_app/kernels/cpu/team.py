"""Threads that run one kernel together.

Every thread runs the whole kernel. A stage of it is a loop, `while claim(worker, items)`, that
hands out items to whoever asks and ends once all are done. So a thread that starts late, or
loses its core between items, holds nobody up.
"""

import platform
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from serve_app.kernels.cpu.emit import I32, I64, Emitter, Value, primitive
from serve_app.kernels.cpu.jit import routine

# One thread's view of a launch, indexed by the constants below.
Worker: TypeAlias = NDArray[np.int64]
START, STOP, THREAD, _THREADS, _COUNTERS, _STAGE_START, _LAP_START, _AWAY = range(8)

_SPINS = 3000  # about 0.1 ms; then sleep, so that a preempted thread can have this core
_MOST_AWAY_NS = 4_000_000  # in one launch; beyond that, who wants the core is not just passing by
# Byte offsets of a launch's two shared counters. On one cache line, the threads that wait for the
# second would keep taking it from those that claim.
_CLAIMED = 0
_DONE = 128
_CLOSED = 2**62  # as both counters' value, it leaves no item to claim or to wait for
_WHOLE_SYSTEM = 15  # the only operand of Arm's instruction barrier


class Team:
    """The threads that run kernels: the calling one, and `size - 1` helpers.

    One thread at a time may call `run`.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(size - 1)]
        for inbox in self._inboxes:
            threading.Thread(target=_help, args=(inbox,), name="kernels", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, kernel: Callable[..., None], *args: Any, alone: bool = False) -> None:
        """Call `kernel(worker, *args)` on every thread, and return when its work is done."""
        # Fresh state, since a late helper may still look at the last launch's. Rows are far enough
        # apart not to share a cache line; the last two hold the counters.
        size = 1 if alone else self.size
        state = np.zeros((size + 2, 16), np.int64)
        state[:size, THREAD] = range(size)
        state[:size, _THREADS] = size
        state[:size, _COUNTERS] = state[size].ctypes.data
        state[0, _LAP_START] = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        for thread in range(1, size):
            self._inboxes[thread - 1].put((kernel, state[thread], *args))
        kernel(state[0], *args)
        # The caller may now change the arguments, and a late helper would see other stages in them.
        state[size:] = _CLOSED


def _help(inbox: "queue.SimpleQueue[Any]") -> None:
    while launch := inbox.get():
        launch[0](*launch[1:])
        del launch


@routine
def claim(worker: Worker, items: int) -> bool:
    """Report this thread's last span done and take the next, `worker[START]:worker[STOP]`.

    Returns False once every item of the stage is done, by whichever thread.
    """
    counters = worker[_COUNTERS]
    first = worker[_STAGE_START]
    end = first + items
    if worker[STOP]:
        _add(counters + _DONE, worker[STOP] - worker[START])
    taken = _read(counters + _CLAIMED)
    while taken < end:
        # Long spans first, for streaming reads; short ones last, so that threads end together.
        span = max(1, (end - taken) // (2 * worker[_THREADS] - 1))
        if _swap(counters + _CLAIMED, taken, taken + span):
            worker[START] = taken - first
            worker[STOP] = taken - first + span
            return True
        taken = _read(counters + _CLAIMED)
    if worker[STOP]:
        _offer_core(worker)
    waits = 0
    while _read(counters + _DONE) < end:
        waits += 1
        if waits < _SPINS:
            _pause()
        else:
            _sleep(30)
    worker[STOP] = 0
    worker[_STAGE_START] = end
    return False


@routine
def _offer_core(worker: Worker) -> None:
    """Let others run now, while no thread depends on this one, and not in the middle of a span."""
    if worker[_THREADS] > 1 and worker[_AWAY] < _MOST_AWAY_NS:
        before = _clock()
        _yield()
        worker[_AWAY] += _clock() - before


@routine
def lap(worker: Worker, nanoseconds: NDArray[np.int64], part: int) -> None:
    """Charge the time since the last lap to `part`, for benchmarks."""
    if worker[THREAD] == 0:
        now = _clock()
        nanoseconds[part] += now - worker[_LAP_START]
        worker[_LAP_START] = now


@primitive(types.int64)
def _clock(e: Emitter) -> Value:
    timespec = e.variable(ir.ArrayType(I64, 2)(None))
    e.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
    seconds, nanoseconds = (e.ir.extract_value(e.ir.load(timespec), i) for i in (0, 1))
    return e.ir.add(e.ir.mul(seconds, I64(10**9)), nanoseconds)


@primitive(types.int64, types.int64)
def _read(e: Emitter, counter: Value) -> Value:
    return e.ir.load_atomic(e.at(counter), "acquire", 8, typ=I64)


@primitive(types.void, types.int64, types.int64)
def _add(e: Emitter, counter: Value, amount: Value) -> None:
    e.ir.atomic_rmw("add", e.at(counter), amount, "acq_rel")


@primitive(types.boolean, types.int64, types.int64, types.int64)
def _swap(e: Emitter, counter: Value, expected: Value, new: Value) -> Value:
    return e.ir.extract_value(e.ir.cmpxchg(e.at(counter), expected, new, "acq_rel", "acquire"), 1)


@primitive(types.void)
def _pause(e: Emitter) -> None:
    if platform.machine() == "x86_64":
        e.call("llvm.x86.sse2.pause", ir.VoidType())
    elif platform.machine() in ("aarch64", "arm64"):  # its `yield` takes no time on most cores
        e.call("llvm.aarch64.isb", ir.VoidType(), I32(_WHOLE_SYSTEM))


@primitive(types.void)
def _yield(e: Emitter) -> None:
    e.call("sched_yield", I32)


@primitive(types.void, types.int32)
def _sleep(e: Emitter, microseconds: Value) -> None:
    e.call("usleep", I32, microseconds)
