"""Which code computes each of a decoder's fused steps."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from serve_app.backends.torch import delta
from serve_app.kernels import reference


@dataclass
class Kernels:
    """The references, until a check puts Triton's in their place. Each field names a fast path."""

    attention: Callable[..., Tensor] = reference.attend
    rotary: Callable[..., Tensor] = reference.prepare_heads
    norm: Callable[..., tuple[Tensor, Tensor]] = reference.add_norm
    activation: Callable[..., Tensor] = reference.activate
    linear_attention: Callable[..., Tensor] = delta.gated_delta


def triton_kernels() -> Kernels:
    """Triton is installed only with CUDA, and is slow to import."""
    from serve_app.kernels.cuda.activation import activate
    from serve_app.kernels.cuda.attention import attend
    from serve_app.kernels.cuda.delta import gated_delta
    from serve_app.kernels.cuda.norm import add_norm
    from serve_app.kernels.cuda.rotary import prepare_heads

    return Kernels(attend, prepare_heads, add_norm, activate, gated_delta)
