"""The ops in plain torch. Each rounds where transformers does."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.backends.torch.cache import PagedAttention
from serve_app.backends.torch.delta import gated_delta
from serve_app.backends.torch.mlp import activate, mix_experts, side_by_side
from serve_app.backends.torch.weights import TorchWeights
from serve_app.models.ops import (
    Activation,
    Attention,
    Embedding,
    Experts,
    GatedDelta,
    Head,
    Linear,
    Norm,
    Rotary,
    Scalar,
)


class TorchOps:
    """The `Ops` of one batch. Values follow the layers from one device to the next."""

    def __init__(
        self,
        weights: TorchWeights,
        tokens: Tensor,
        logit_rows: Tensor,
        paged: PagedAttention,
        adapter_rows: Mapping[int, Tensor],
    ) -> None:
        self._weights = weights
        self._tokens = tokens
        self._logit_rows = logit_rows
        self._paged = paged
        self._adapter_rows = adapter_rows
        self._angles: dict[tuple[Rotary, torch.device], tuple[Tensor, Tensor]] = {}

    def embed(self, embedding: Embedding, scale: float = 1.0) -> Tensor:
        rows = _scaled(functional.embedding(self._tokens, self._weights.tables[embedding]), scale)
        layout = self._paged.layout
        if layout.image_vectors is not None and embedding is self._weights.first_table:
            rows[layout.image_rows] = layout.image_vectors.to(rows.dtype)
        return rows

    def embed_positions(self, embedding: Embedding, token_types: Embedding | None = None) -> Tensor:
        layout = self._paged.layout
        rows = functional.embedding(layout.positions, self._weights.tables[embedding])
        if token_types and layout.token_types is not None:
            rows += functional.embedding(layout.token_types, self._weights.tables[token_types])
        return rows

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else residual + _scaled(x, scale)
        total = total.to(self._weights.norms[norm].device)
        return self._norm(total, norm), total

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        out = side_by_side(x, self._weights.linears[linear])
        for adapter, rows in self._adapter_rows.items():
            if pair := self._weights.lora.get((linear, adapter)):
                rows = rows.to(x.device)
                out[rows] += x[rows] @ pair[0] @ pair[1]
        return out

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        op = attention
        query, *others = torch.split(qkv, list(op.qkv_widths), 1)
        # Each becomes [tokens, heads, head_dim].
        query, gates = torch.unflatten(query, 1, (op.shape.heads, -1)).tensor_split(
            [op.shape.head_dim], 2
        )
        others = [torch.unflatten(part, 1, (-1, op.shape.head_dim)) for part in others]
        query_norm, key_norm = op.head_norms or (None, None)
        query = self._prepare_heads(query, query_norm, op.rotary)
        if op.query_growth:
            rate, period = op.query_growth
            periods = self._paged.layout.positions.to(query.device) // period
            query = query * (1 + rate * periods.log1p())[:, None, None].to(query.dtype)
        if others:
            key = self._prepare_heads(others[0], key_norm, op.rotary)
            value = self._prepare_heads(others[-1], op.value_norm, None)
            self._paged.write(op.layer, key, value)
        options = op.scale, op.window, op.cap, self._weights.vectors.get(op), op.sees_ahead
        result = self._paged.read(op.layer, query, *options)
        return (result * gates.sigmoid() if op.gated else result).flatten(1)

    def gated_delta(self, x: Tensor, rates: Tensor, delta: GatedDelta) -> Tensor:
        channels, gates = torch.tensor_split(x, [delta.channels], 1)
        states = self._paged.states[delta.layer]
        groups = self._paged.layout.state_groups or []
        heads = gated_delta(channels, rates, delta, self._weights.deltas[delta], states, groups)
        return (self._norm(heads, delta.norm).flatten(1) * functional.silu(gates.float())).to(
            x.dtype
        )

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(x, activation)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        weights = self._weights
        return mix_experts(x, scores, experts, weights.experts[experts], weights.vectors[experts])

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y.to(x.device)

    def multiply(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return x * _scaled(y.to(x.device), scale)

    def gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def rescale(self, x: Tensor, factor: Scalar) -> Tensor:
        return x * self._weights.vectors[factor].to(x.dtype)

    def part(self, x: Tensor, start: int, width: int) -> Tensor:
        return x[:, start : start + width]

    def logits(self, x: Tensor, head: Head, scale: float = 1.0) -> Tensor:
        logits = _scaled(self._weights.head(x[self._logit_rows]), scale)
        return torch.tanh(logits / head.cap) * head.cap if head.cap else logits

    def _prepare_heads(self, heads: Tensor, norm: Norm | None, rotary: Rotary | None) -> Tensor:
        heads = self._norm(heads, norm) if norm else heads
        return self._rotate(heads, rotary) if rotary else heads

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        parameters = self._weights.norms[norm]
        weight = parameters[0]
        if norm.centered:
            return functional.layer_norm(x, [norm.width], weight, parameters[1], norm.epsilon)
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)
        return (weight * normed.to(weight.dtype)).to(x.dtype)

    def _rotate(self, heads: Tensor, rotary: Rotary) -> Tensor:
        key = rotary, heads.device
        if key not in self._angles:
            layout = self._paged.layout
            frequencies = self._weights.frequencies[key]
            if rotary.short_context:
                assert layout.long_ropes is not None  # the cache's spec asks for them
                frequencies = frequencies[layout.long_ropes.to(heads.device)]
            positions = layout.positions[:, None]
            if layout.rope_positions is not None:
                positions = layout.rope_positions[:, list(rotary.axes)]
            angles = (positions.to(heads.device).float() * frequencies)[:, None]
            self._angles[key] = (
                _scaled(angles.cos(), rotary.scale).to(heads.dtype),
                _scaled(angles.sin(), rotary.scale).to(heads.dtype),
            )
        cos, sin = self._angles[key]
        pairs = len(rotary.frequencies)
        first, second, rest = torch.tensor_split(heads, [pairs, 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
