"""Our attention, as transformers calls it: one row of tokens that holds many sequences."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from transformers import AttentionInterface

from serve_app.errors import UnsupportedError
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.paged import paged_attention
from serve_app.runners.cpu_cache import NO_WINDOW, AttentionShape, make_cache
from serve_app.runners.source import Source

IMPLEMENTATION = "tokenray"
# Arguments that change what attention computes, and that ours does not have.
_EXTRAS = ("softcap", "s_aux", "sinks", "position_bias", "alibi", "indices")

Tensor = torch.Tensor  # queries, keys, values and results are [tokens, heads, head_dim]


class Backend(Protocol):
    def attend(
        self, call: "Pass", query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        """Cache the keys and values of layer `call.layer`, and attend over the cache."""
        ...


@dataclass
class Pass:
    """One forward pass. It reaches each attention layer among the model's keyword arguments."""

    backend: Backend
    step: Any  # the batch, in the form that the backend takes
    layer: int = 0


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    call = options.get("tokenray_pass")
    if call is None or mask is not None:
        raise UnsupportedError("its attention has masks of its own, or takes no arguments of ours")
    if extras := [name for name in _EXTRAS if options.get(name) is not None]:
        raise UnsupportedError(f"its attention uses {extras[0]}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window") or NO_WINDOW
    tensors = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    result = call.backend.attend(call, *tensors, float(scale), window)
    call.layer += 1
    return result[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


class KernelBackend:
    """The CPU kernel."""

    def __init__(self, source: Source, shape: AttentionShape) -> None:
        self._cache, self._team = make_cache(source, shape), source.team
        self.block_count = len(self._cache.pages)

    def attend(
        self, call: Pass, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        parts = [tensor.numpy().reshape(len(query), -1) for tensor in (query, key, value)]
        qkv = np.concatenate([*parts, np.zeros((len(query), LANES), np.float32)], axis=1)
        out = np.empty(parts[0].shape, np.float32)
        arguments = call.step, call.layer, np.ascontiguousarray(qkv), scale, window, out
        self._team.run(paged_attention, self._cache, *arguments)
        return torch.from_numpy(out.reshape(query.shape))
