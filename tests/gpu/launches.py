"""Counting what would be launched on a GPU."""

import re
from contextlib import contextmanager
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode


class Launches(TorchDispatchMode):
    """The names of torch's operations that would run on a device."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not function.is_view and not re.search("empty|pin|resolve", name):
            self.names.append(name)
        return function(*args, **(kwargs or {}))


@contextmanager
def counting_launches():
    """Yields the names of torch's, and of Triton's kernels, which are not run."""
    from triton.runtime.jit import KernelInterface

    def note(kernel, grid):
        return lambda *args, **options: launches.names.append(kernel.fn.__name__)

    with patch.object(KernelInterface, "__getitem__", note), Launches() as launches:
        yield launches.names
