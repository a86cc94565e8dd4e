"""Between the host and a torch device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from serve_app.engine.batch import Batch
from serve_app.errors import first_line


def upload(values: Any, dtype: DTypeLike, device: torch.device) -> torch.Tensor:
    """Copy to a device. From pinned memory, CUDA does so without making the host wait."""
    tensor = torch.from_numpy(np.array(values, dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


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
