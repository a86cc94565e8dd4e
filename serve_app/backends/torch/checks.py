"""A fast path is used only once it has matched the reference, on this GPU with this model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from serve_app.backends.torch.linear import QuantizedLinear
from serve_app.engine.batch import Chunk
from serve_app.errors import first_line
from serve_app.kernels import reference
from serve_app.types import Job, SamplingParams

logger = logging.getLogger(__name__)

PROBE_BLOCKS = 2  # a cache of this many is enough for the checks that run the model
_TOLERANCES = {
    torch.float32: 1e-3,
    torch.float16: 5e-3,
    torch.bfloat16: 3e-2,
    torch.float8_e4m3fn: 0.13,  # each number may be rounded the other way
}


@contextmanager
def or_the_reference(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a mismatch, or anything from Triton's compiler or the driver
        reason = f"{type(error).__name__}: {first_line(error)}"
        logger.warning("Using the slower reference in place of %s: %s", what, reason)


def require_match(got: Tensor, want: Tensor) -> None:
    require_no([mismatch(got, want)])


def mismatch(got: Tensor, want: Tensor) -> float:
    """The worst row's relative error, or 0 if rounding explains it. One row cannot hide in many."""
    tolerance = _TOLERANCES[want.dtype]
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


@torch.inference_mode()
def use_gptq_kernel(model: nn.Module) -> None:
    """Checks one layer of each kind, in both of the kernel's variants."""
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    layers = [layer for layer in layers if not layer.is_float8]  # torch multiplies by those
    if not layers:
        return
    with or_the_reference("the GPTQ kernel"):
        from serve_app.kernels import cuda

        kinds = {
            (m.words.shape, m.words.device, m.bits, m.group, m.order is None): m for m in layers
        }
        for layer in kinds.values():
            bias = layer.bias
            for rows in (3, 70):
                x = noise(rows, layer.in_features, dtype=bias.dtype, device=bias.device)
                want = reference.multiply(x, layer.packed, bias)
                require_match(cuda.multiply(x, layer.packed, bias), want)
        for layer in layers:
            layer.multiply = cuda.multiply
