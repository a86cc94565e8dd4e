"""What this machine can do at best: `python -m benchmarks.hardware`."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types

from serve_app.kernels.cpu import dot
from serve_app.kernels.cpu.emit import FLOATS, I64, INTS, LANES, Emitter, Value, address, primitive
from serve_app.kernels.cpu.isa import HOST
from serve_app.kernels.cpu.memory import lazy_zeros
from serve_app.kernels.cpu.team import START, STOP, THREAD, Team, Worker, claim, start_helpers
from serve_app.planning.machine import usable_cores

_ROUNDS, _PIECES = 1 << 14, 1024
_PIECE_BYTES = 64 * _ROUNDS
_BYTE_ROWS = HOST.integer_rows


class Limits(NamedTuple):
    """A second, on all cores."""

    bytes_read: float
    float_products: float
    byte_products: float


@primitive(types.void, types.int64, types.int64)
def _read(e: Emitter, data: Value, out: Value) -> None:
    total = e.variable(INTS(None))
    with e.loop(I64(_ROUNDS)) as line:
        e.prefetch(e.at(e.at(data, line, 64), 2048))
        e.ir.store(e.ir.add(e.ir.load(total), e.load(INTS, e.at(data, line, 64))), total)
    e.store(e.ir.load(total), e.at(out))


@primitive(types.void, types.int64, types.int64)
def _multiply_floats(e: Emitter, _: Value, out: Value) -> None:
    factor = e.load(FLOATS, e.at(out))
    totals = [e.variable(e.load(FLOATS, e.at(out, i, 64))) for i in range(HOST.float_rows)]
    with e.loop(I64(_ROUNDS)):
        for total in totals:
            e.ir.store(e.fma(factor, factor, e.ir.load(total)), total)
    for i, total in enumerate(totals):
        e.store(e.ir.load(total), e.at(out, i, 64))


@primitive(types.void, types.int64, types.int64)
def _multiply_bytes(e: Emitter, _: Value, out: Value) -> None:
    """Unpacking 4-bit codes and multiplying them, from the first cache and with no scales."""
    with e.loop(I64(_ROUNDS)):
        # As if this wrote to memory; or LLVM would see that all rounds are alike, and run just one.
        e.ir.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
        rows = [e.at(out, row, 64) for row in range(_BYTE_ROWS)]
        codes = dot.Codes(4)
        lines = dot.unpacked_lines(e, codes, e.at(out, 2048))
        for row, product in zip(rows, dot.block_products(e, codes, lines, rows), strict=True):
            e.store(product, e.at(row, 1024))


def _best_rate(team: Team, work: Any, data: Any, amount: int) -> float:
    @numba.njit(nogil=True, _nrt=False)  # type: ignore[untyped-decorator]
    def run(worker: Worker, data: Any, scratch: Any) -> None:
        start_helpers(worker)
        while claim(worker, _PIECES):
            for piece in range(worker[START], worker[STOP]):
                work(address(data) + piece * _PIECE_BYTES, address(scratch[worker[THREAD]]))

    scratch = lazy_zeros((team.size, 8192), np.uint8)
    seconds = min(_seconds(lambda: team.run(run, data, scratch)) for _ in range(20))
    return _PIECES * amount / seconds


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_limits() -> Limits:
    team = Team(usable_cores())
    data = lazy_zeros((_PIECES * _PIECE_BYTES,), np.uint8, huge_pages=True)
    data[:] = 1
    return Limits(
        _best_rate(team, _read, data, _PIECE_BYTES),
        _best_rate(team, _multiply_floats, data, _ROUNDS * HOST.float_rows * LANES),
        _best_rate(team, _multiply_bytes, data, _ROUNDS * _BYTE_ROWS * LANES * dot.BLOCK),
    )


def describe_limits(limits: Limits) -> str:
    read, floats, integers = (f"{rate / 1e9:.1f}" for rate in limits)
    return f"{HOST.name}: {read} GB/s read; {floats} float, {integers} byte G multiply-adds/s"


if __name__ == "__main__":
    print(describe_limits(measure_limits()))
