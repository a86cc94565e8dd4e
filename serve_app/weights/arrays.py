"""Between torch and NumPy without a copy, for bfloat16 too."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.dtype != torch.bfloat16:
        return tensor.detach().numpy()
    array: NDArray[Any] = tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return array


def to_torch(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
