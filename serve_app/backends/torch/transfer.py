"""Between the host and a torch device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from serve_app.engine.batch import Batch
from serve_app.errors import first_line


def upload(values: Any, dtype: DTypeLike, device: torch.device) -> torch.Tensor:
    """Copy to a device. From pinned memory, CUDA does so without making the host wait."""
    tensor = torch.from_numpy(np.array(values, dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_together(
    arrays: Sequence[NDArray[np.integer]], device: torch.device
) -> Sequence[torch.Tensor]:
    """Flat arrays as int32, in one copy. Only the first is sure to be aligned to 16 bytes."""
    sizes = [len(array) for array in arrays]
    # torch reuses pinned memory only once the copies from it are done.
    staging = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=staging.numpy())
    return staging.to(device, non_blocking=device.type == "cuda").split_with_sizes(sizes)


def download(tensor: torch.Tensor) -> Callable[[], NDArray[Any]]:
    """Start a copy to the host. What it returns waits for that, and for nothing launched later."""
    if not tensor.is_cuda:
        return lambda: tensor.cpu().numpy()
    on_host = tensor.to("cpu", non_blocking=True)  # into pinned memory
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> NDArray[Any]:
        copied.synchronize()
        return on_host.numpy()

    return wait


def upload_adapter_rows(batch: Batch, device: torch.device) -> dict[int, torch.Tensor]:
    by_adapter = batch.rows_by_adapter()
    return {adapter: upload(rows, np.int64, device) for adapter, rows in by_adapter.items()}


@contextmanager
def raising_memory_error() -> Iterator[None]:
    """torch has several ways to say that a device is full, and the engine knows Python's."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
            raise MemoryError(first_line(error)) from error
        raise
