"""A fast path is used only once it has matched the reference, on this GPU with this model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from serve_app.engine.batch import Chunk
from serve_app.types import Job, SamplingParams

PROBE_BLOCKS = 2  # a cache of this many is enough for the checks that run the model
_TOLERANCES = {
    torch.float32: 1e-3,
    torch.float16: 5e-3,
    torch.bfloat16: 3e-2,
    torch.float8_e4m3fn: 0.13,  # each number may be rounded the other way
}


def require_match(got: Tensor, want: Tensor) -> None:
    require_no([mismatch(got, want)])


def mismatch(got: Tensor, want: Tensor, precision: torch.dtype | None = None) -> float:
    """The worst row's relative error, or 0 if rounding explains it. One row cannot hide in many."""
    tolerance = _TOLERANCES[precision or want.dtype]
    got = got.flatten(1).float()
    want = want.flatten(1).float()
    error = float(((got - want).norm(dim=1) / (want.norm(dim=1) + 1e-20)).max())
    return 0.0 if error <= tolerance else error


def require_no(mismatches: Sequence[float]) -> None:
    if error := next(filter(None, mismatches), None):
        raise ArithmeticError(f"it differs from the reference by {error:.2g}")


def noise(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def probe_chunk(tokens: Sequence[int], start: int = 0, block: int = 0) -> Chunk:
    return Chunk(tokens, start, [block], len(tokens), Job(tokens, SamplingParams()))
