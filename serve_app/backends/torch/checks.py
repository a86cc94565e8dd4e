"""A fast path is used only once it has matched the reference, on this GPU with this model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from serve_app.backends.torch.cache import TorchCache, lay_out
from serve_app.backends.torch.linear import QuantizedLinear
from serve_app.engine.batch import Batch, Chunk
from serve_app.errors import first_line
from serve_app.kernels import reference
from serve_app.kernels.reference import Layout
from serve_app.types import Job, SamplingParams

logger = logging.getLogger(__name__)

PROBE_BLOCKS = 2  # a cache of this many is enough for the checks that run the model
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@contextmanager
def or_the_reference(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a mismatch, or anything from Triton's compiler or the driver
        reason = f"{type(error).__name__}: {first_line(error)}"
        logger.warning("Using the slower reference in place of %s: %s", what, reason)


def require_match(got: Tensor, want: Tensor) -> None:
    """Row by row, so that one wrong token cannot hide among many."""
    tolerance = _TOLERANCES[want.dtype]
    got = got.flatten(1).float()
    want = want.flatten(1).float()
    error = float(((got - want).norm(dim=1) / (want.norm(dim=1) + 1e-20)).max())
    if not error <= tolerance:
        raise ArithmeticError(f"it differs from the reference by {error:.2g}")


def noise(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def probe_chunk(tokens: Sequence[int], start: int = 0, block: int = 0) -> Chunk:
    return Chunk(tokens, start, [block], len(tokens), Job(tokens, SamplingParams()))


class CheckedAttention:
    """Attention kernels that are compared with the reference at every call."""

    def __init__(self, kernels: ModuleType) -> None:
        self._kernels = kernels

    def write_kv(self, cache: Tensor, key: Tensor, value: Tensor, layout: Layout) -> None:
        want = cache.clone()
        reference.write_kv(want, key, value, layout)
        self._kernels.write_kv(cache, key, value, layout)
        require_match(cache.flatten(0, 2), want.flatten(0, 2))

    def attend(self, *arguments: Any) -> Tensor:
        got: Tensor = self._kernels.attend(*arguments)
        require_match(got, reference.attend(*arguments))
        return got


def check_attention_kernels(kernels: ModuleType, cache: TorchCache) -> None:
    """On noise of the model's shapes, in a decode step and in one with a prompt."""
    checked = CheckedAttention(kernels)
    own_windows = [group.window for group in cache.spec.groups]
    windows = {min(window, 40) for window in own_windows} | {max(own_windows)}
    far = replace(probe_chunk([0], 100), blocks=[5, 0, 7, 2, 9, 4, 1])
    prefill = replace(probe_chunk([0] * 21, 10), blocks=[8, 3])
    for device, (heads, kv_heads, head_dim) in set(
        zip(cache.devices, cache.spec.shapes, strict=True)
    ):
        random = partial(noise, dtype=cache.dtype, device=device)
        for chunks in ([far, probe_chunk([0], 0, 6)], [far, prefill]):
            layout = lay_out(Batch.pack(chunks), cache.spec, device)
            rows = len(layout.positions)
            query = random(rows, heads, head_dim)
            key, value = random(2, rows, kv_heads, head_dim)
            blocks = random(2, 10, cache.spec.block_size, kv_heads, head_dim)
            checked.write_kv(blocks, key, value, layout)
            for window in windows:
                checked.attend(query, blocks, layout, head_dim**-0.5, window)
            if cache.spec.images:  # as if the prompt's first tokens were those of a picture
                ends = (layout.positions + 1).clamp(min=20 if prefill in chunks else 0)
                checked.attend(query, blocks, layout._replace(ends=ends), 0.1, min(windows))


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
