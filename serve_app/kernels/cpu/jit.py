"""How kernels are compiled, and where the compiled code is kept."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar, cast

import numba

from serve_app.kernels.cpu.cache_folder import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so reference counts (`_nrt`) would only make threads contend.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def kernel(function: Function) -> Function:
    """Compile an entry point that Python calls, and cache it on disk."""
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(cache_folder())
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = usual
    load_or_compile = compiled.compile

    def in_turn(signature: Any) -> Any:
        with _turn(function.__name__):
            return load_or_compile(signature)

    compiled.compile = in_turn
    return cast(Function, compiled)


@contextmanager
def _turn(name: str) -> Iterator[None]:
    """Of replicas that start together, one compiles, and the others find its result."""
    with ExitStack() as stack:
        with suppress(OSError):  # the folder may be read-only
            lock = stack.enter_context((cache_folder() / f"{name}.lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def routine(function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    compiled = numba.njit(**options)(function)
    # Numba would compile it anew for each constant that it is called with.
    template = compiled.get_call_template
    compiled.get_call_template = lambda args, kws: template(
        [*map(numba.types.unliteral, args)], kws
    )
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """As `routine`, for a function that has one caller and calls large ones.

    Numba compiles all that a function calls once more with it, so each level of calls costs time.
    """
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))
