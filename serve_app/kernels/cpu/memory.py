"""Memory for weights and caches: zeroed, aligned, and resident only once touched."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from serve_app.arithmetic import ceil_div

ALIGNMENT = 64  # a cache line
_CHUNK_BYTES = 64 << 20


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike, huge_pages: bool = False) -> NDArray[Any]:
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # only some Linux systems have them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, count).reshape(shape)


class Arena:
    """An allocator that places arrays side by side, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._rest):
            self._rest = lazy_zeros((max(size, _CHUNK_BYTES),), np.uint8, huge_pages=True)
        taken = self._rest[:size]
        self._rest = self._rest[ceil_div(size, ALIGNMENT) * ALIGNMENT :]
        return taken.view(dtype).reshape(shape)
