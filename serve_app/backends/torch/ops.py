"""The ops in plain torch. Each rounds where transformers does."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.backends.torch.cache import PagedAttention
from serve_app.backends.torch.mlp import activate, mix_experts, side_by_side
from serve_app.backends.torch.weights import TorchWeights
from serve_app.models.ops import (
    Activation,
    Attention,
    Embedding,
    Experts,
    Head,
    Linear,
    Norm,
    Rotary,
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
        rows = _scaled(functional.embedding(self._tokens, self._weights.embedding.weight), scale)
        layout = self._paged.layout
        if layout.image_vectors is not None:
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
        # Each is [tokens, heads, head_dim].
        query, key, value = (
            torch.unflatten(part, 1, (-1, attention.shape.head_dim))
            for part in torch.split(qkv, list(attention.qkv_widths), 1)
        )
        if attention.head_norms:
            query = self._norm(query, attention.head_norms[0])
            key = self._norm(key, attention.head_norms[1])
        if attention.rotary:
            query = self._rotate(query, attention.rotary)
            key = self._rotate(key, attention.rotary)
        if attention.query_growth:
            rate, period = attention.query_growth
            periods = self._paged.layout.positions.to(query.device) // period
            query = query * (1 + rate * periods.log1p())[:, None, None].to(query.dtype)
        options = attention.scale, attention.window, attention.cap
        sinks = self._weights.sinks.get(attention)
        result = self._paged.attend(attention.layer, query, key, value, *options, sinks)
        return result.flatten(1)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(x, activation)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        return mix_experts(x, scores, experts, self._weights.experts[experts])

    def logits(self, x: Tensor, head: Head, scale: float = 1.0) -> Tensor:
        logits = _scaled(self._weights.head(x[self._logit_rows]), scale)
        return torch.tanh(logits / head.cap) * head.cap if head.cap else logits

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
            positions = layout.positions.to(heads.device)
            angles = positions[:, None, None].float() * frequencies[:, None]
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
