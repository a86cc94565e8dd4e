"""What each CUDA kernel computes, in plain torch. MPS runs this, and so does a GPU on a mismatch.

A layer's cache is [2, blocks, block size, KV heads, head_dim]: keys, then values.
Queries, keys, values and attention's result are [tokens, heads, head_dim].
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.arithmetic import ceil_div
from serve_app.kernels.layout import Layout

QUICK_GELU_SLOPE = 1.702
DELTA_EPSILON = 1e-6  # of the lengths of linear attention's queries and keys


class NormWeights(NamedTuple):
    """Those of an RMS norm, or with a bias those of a layer norm."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


class Heads(NamedTuple):
    """What happens to an attention layer's projections before it attends."""

    queries: int  # heads
    gated: bool = False  # each query head is followed by as many gates
    query_norm: NormWeights | None = None
    key_norm: NormWeights | None = None
    value_norm: NormWeights | None = None
    angles: tuple[Tensor, Tensor] | None = None  # the cosines and sines, [tokens, pairs]
    query_scales: Tensor | None = None  # [tokens]


class DeltaRule(NamedTuple):
    """The weights of a layer of linear attention, in float32, and its sizes."""

    convolution: Tensor  # [taps, channels]
    rates: Tensor  # [value heads]: the state decays by exp(rate * softplus(step + bias))
    biases: Tensor
    key_heads: int
    key_dim: int
    value_dim: int


def add_norm(
    x: Tensor, residual: Tensor | None, norm: NormWeights, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The norm of the sum `residual + scale * x`, and that sum. With no residual it is `x`."""
    total = x if residual is None else residual + (x if scale == 1 else x * scale)
    return _norm(total, norm), total


def _norm(x: Tensor, norm: NormWeights | None) -> Tensor:
    if norm is None:
        return x
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)
    return (norm.weight * normed.to(norm.weight.dtype)).to(x.dtype)


def activate(x: Tensor, kind: str, limit: float = 0.0) -> Tensor:
    """`kind` is the name of an `Activation`. In a GLU, the first half of `x` gates the second."""
    if not kind.endswith("GLU"):
        return functional.gelu(x, approximate="none" if kind == "GELU" else "tanh")
    gate, up = x.chunk(2, 1)
    if kind == "CLAMPED_SWIGLU":
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + 1) * (gate * torch.sigmoid(gate * QUICK_GELU_SLOPE))
    return (functional.silu(gate) if kind == "SWIGLU" else activate(gate, "GELU_TANH")) * up


def prepare_heads(qkv: Tensor, heads: Heads, cache: Tensor, layout: Layout) -> Tensor:
    """Cache the keys and values, and return the queries, contiguous.

    `qkv` has queries, keys and values side by side. It may lack values, and then its keys serve
    as those too; or both, and then nothing is cached.
    """
    block, kv_heads, dim = cache.shape[2:]
    vectors = torch.unflatten(qkv, 1, (-1, dim))
    step = 2 if heads.gated else 1
    query, others = torch.tensor_split(vectors, [step * heads.queries], 1)
    query = _rotate(_norm(query[:, ::step], heads.query_norm), heads.angles)
    if heads.query_scales is not None:
        query = query * heads.query_scales[:, None, None].to(query.dtype)
    if others.shape[1]:
        key = _rotate(_norm(others[:, :kv_heads], heads.key_norm), heads.angles)
        pairs = torch.stack([key, _norm(others[:, -kv_heads:], heads.value_norm)])
        if cache.itemsize == 1:
            largest = torch.finfo(cache.dtype).max
            pairs = pairs.clamp(-largest, largest)
        blocks = layout.tables[layout.sequences, layout.positions // block]
        # Padding goes to the last block, which is spare.
        slots = torch.where(layout.sequences < 0, -1, blocks * block + layout.positions % block)
        cache.flatten(1, 2)[:, slots] = pairs.to(cache.dtype)
    return query.contiguous()


def _rotate(heads: Tensor, angles: tuple[Tensor, Tensor] | None) -> Tensor:
    if angles is None:
        return heads
    cos, sin = (part[:, None].to(heads.dtype) for part in angles)
    pairs = cos.shape[2]
    first, second, rest = torch.tensor_split(heads, [pairs, 2 * pairs], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def attend(
    query: Tensor,
    cache: Tensor,
    layout: Layout,
    scale: float,
    window: int,
    cap: float = 0.0,  # if not 0, a score x becomes cap * tanh(x / cap)
    sinks: Tensor | None = None,  # float32 [heads]: one more score, which has no value
) -> Tensor:
    """Each token attends to itself and the `window - 1` positions before it.

    With the layout's `ends`, it attends to later ones too, up to those.
    """
    results = []
    first = 0
    parts = torch.split(query, [count for _, _, count in layout.spans])
    for (table_row, start, count), queries in zip(layout.spans, parts, strict=True):
        end = start + count
        size = cache.shape[2]
        # Blocks before the window may have gone to another sequence.
        oldest = max(0, start + 1 - window) // size * size
        blocks = layout.tables[table_row, oldest // size : ceil_div(end, size)]
        cached = cache[:, blocks].to(query.dtype).flatten(1, 2)
        keys, values = cached[:, : end - oldest].transpose(1, 2)
        positions = torch.arange(oldest, end, device=query.device)
        own = positions[start - oldest :]
        ends = own + 1 if layout.ends is None else layout.ends[first : first + count]
        first += count
        is_near = own[:, None] - positions < window
        visible = (positions < ends[:, None]) & is_near
        operands = queries.transpose(0, 1), keys, values, visible
        if cap or sinks is not None:
            result = _attend_stepwise(*operands, scale, cap, sinks)
        else:
            result = functional.scaled_dot_product_attention(
                *operands, scale=scale, enable_gqa=True
            )
        results.append(result.transpose(0, 1))
    return torch.cat(results)


def _attend_stepwise(
    queries: Tensor,  # [heads, tokens, head_dim]
    keys: Tensor,  # [KV heads, positions, head_dim]
    values: Tensor,
    visible: Tensor,
    scale: float,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    grouped = torch.unflatten(queries, 0, (len(keys), -1))
    scores = (grouped.float() @ keys[:, None].float().mT) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = torch.logaddexp(log_total, sinks.view(len(keys), -1, 1, 1))
    return ((scores - log_total).exp().to(values.dtype) @ values[:, None]).flatten(0, 1)
