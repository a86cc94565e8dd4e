"""What compiled code needs to work beside other threads: atomic counters, waits and locks."""

import ctypes
import platform
import time

from llvmlite import ir
from numba import types

from serve_app.kernels.cpu.emit import I32, I64, Emitter, Value, primitive

_WHOLE_SYSTEM = 15  # the only operand of Arm's instruction barrier


@primitive(types.int64)
def clock(e: Emitter) -> Value:
    timespec = e.variable(ir.ArrayType(I64, 2)(None))
    e.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
    seconds, nanoseconds = (e.ir.extract_value(e.ir.load(timespec), i) for i in (0, 1))
    return e.ir.add(e.ir.mul(seconds, I64(10**9)), nanoseconds)


@primitive(types.int64, types.int64)
def read(e: Emitter, counter: Value) -> Value:
    return e.ir.load_atomic(e.at(counter), "acquire", 8, typ=I64)


@primitive(types.void, types.int64, types.int64)
def add(e: Emitter, counter: Value, amount: Value) -> None:
    e.ir.atomic_rmw("add", e.at(counter), amount, "acq_rel")


@primitive(types.int64, types.int64, types.int64)
def exchange(e: Emitter, counter: Value, new: Value) -> Value:
    return e.ir.atomic_rmw("xchg", e.at(counter), new, "acq_rel")


@primitive(types.boolean, types.int64, types.int64, types.int64)
def swap(e: Emitter, counter: Value, expected: Value, new: Value) -> Value:
    return e.ir.extract_value(e.ir.cmpxchg(e.at(counter), expected, new, "acq_rel", "acquire"), 1)


@primitive(types.void)
def pause(e: Emitter) -> None:
    if platform.machine() == "x86_64":
        e.call("llvm.x86.sse2.pause", ir.VoidType())
    elif platform.machine() in ("aarch64", "arm64"):  # its `yield` takes no time on most cores
        e.call("llvm.aarch64.isb", ir.VoidType(), I32(_WHOLE_SYSTEM))


@primitive(types.void)
def give_way(e: Emitter) -> None:
    e.call("sched_yield", I32)


@primitive(types.void, types.int32)
def sleep(e: Emitter, microseconds: Value) -> None:
    e.call("usleep", I32, microseconds)


def new_held_lock() -> int:
    """The address of one of Python's own locks, which work without the interpreter."""
    api = ctypes.pythonapi
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))()
    api.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
    return lock


@primitive(types.void, types.int64)
def acquire(e: Emitter, lock: Value) -> None:
    e.call("PyThread_acquire_lock", I32, lock, I32(1))


@primitive(types.void, types.int64)
def release(e: Emitter, lock: Value) -> None:
    e.call("PyThread_release_lock", ir.VoidType(), lock)
