"""Giving memory back to the system."""

import ctypes
from contextlib import suppress


def return_free_memory() -> None:
    """glibc keeps what a load has freed, which can be half the size of what was loaded."""
    with suppress(AttributeError):  # other C libraries lack this
        ctypes.CDLL(None).malloc_trim(0)
