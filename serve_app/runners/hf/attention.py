"""Our attention, as transformers calls it: one row of tokens that holds many sequences."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from serve_app.backends.cpu.cache import CpuCache
from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.kernels import Kernels
from serve_app.backends.torch.stages import Layouts
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import NO_WINDOW
from serve_app.errors import UnsupportedError
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.paged import paged_attention
from serve_app.kernels.cpu.team import Team
from serve_app.kernels.reference import Heads

IMPLEMENTATION = "tokenray"
# Arguments that change what attention computes, and that ours does not have.
_EXTRAS = ("softcap", "s_aux", "sinks", "position_bias", "alibi", "indices")


class BatchAttention(Protocol):
    """One batch's attention. Queries, keys, values and results are [tokens, heads, head_dim]."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        """Cache the layer's keys and values, and attend over the cache."""
        ...


@dataclass
class ForwardContext:
    """One forward pass's state, which reaches each attention layer as a keyword argument."""

    attention: BatchAttention
    layer: int = 0


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    forward = options.get("tokenray_forward")
    if forward is None or mask is not None:
        raise UnsupportedError("its attention has masks of its own, or takes no arguments of ours")
    if extras := [name for name in _EXTRAS if options.get(name) is not None]:
        raise UnsupportedError(f"its attention uses {extras[0]}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window") or NO_WINDOW
    tensors = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    result = forward.attention.attend(forward.layer, *tensors, float(scale), window)
    forward.layer += 1
    return result[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


class TorchAttention:
    """One batch's attention on the torch backend's cache and kernels."""

    def __init__(self, cache: TorchCache, kernels: Kernels, layouts: Layouts) -> None:
        self._cache = cache
        self._kernels = kernels
        self._layouts = layouts

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        cache = self._cache
        blocks = cache.layers[layer]
        layout = cache.layout_of(layer, self._layouts[cache.devices[layer]])
        qkv = torch.cat([query, key, value], 1).flatten(1).to(cache.compute_dtype)
        queries = self._kernels.rotary(qkv, Heads(query.shape[1]), blocks, layout)
        return self._kernels.attention(queries, blocks, layout, scale, window)


class KernelAttention:
    """One batch's attention on the CPU kernel."""

    def __init__(self, cache: CpuCache, batch: Batch, team: Team) -> None:
        self._cache = cache.arrays
        self._step = cache.step_for(batch)
        self._team = team

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        rows = len(query)
        qkv = [tensor.numpy().reshape(rows, -1) for tensor in (query, key, value)]
        width = qkv[0].shape[1]
        # The kernel reads up to 15 numbers past the values.
        room = np.zeros((rows, width + LANES), np.float32)
        values = np.ascontiguousarray(np.concatenate([*qkv, room], axis=1))
        self._team.run(paged_attention, self._cache, self._step, layer, values, scale, window)
        return torch.from_numpy(values[:, -width - LANES : -LANES].reshape(query.shape))
