"""The ops of `models.ops` on one torch device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.experts import mix_experts
from serve_app.backends.torch.kernels import Kernels
from serve_app.backends.torch.linear import side_by_side
from serve_app.backends.torch.weights import TorchWeights
from serve_app.kernels.layout import Layout
from serve_app.kernels.packed import Choices
from serve_app.kernels.reference import DeltaRule, Heads, NormWeights
from serve_app.models.graph import Elementwise, Graph, Node, Part
from serve_app.models.ops import (
    Activation,
    Attention,
    Embedding,
    Experts,
    GatedDelta,
    Head,
    Linear,
    Norm,
    QueryGrowth,
    Rotary,
    Scalar,
)


class TorchOps:
    """Computes some nodes of a family's graph, in the step that `step` has named."""

    _layout: Layout

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        device: torch.device,
        weights: TorchWeights,
        cache: TorchCache,
        kernels: Kernels,
    ) -> None:
        self.device = device
        self._graph = graph
        self._weights = weights
        self._cache = cache
        self._kernels = kernels
        # What all layers of a step share:
        self._angles: dict[Rotary, tuple[Tensor, Tensor]] = {}
        self._query_scales: dict[QueryGrowth, Tensor] = {}
        self._adapter_choices: Choices | None = None
        # Small weights are copied to where they are used, since a graph stays on one device.
        self._norms: dict[Norm | None, NormWeights] = {}
        self._vectors: dict[Attention | Scalar, Tensor] = {}
        self._rotaries: dict[Rotary, tuple[Tensor, Tensor]] = {}
        for node in nodes:
            self._bring_weights(node)

    @contextmanager
    def step(self, layout: Layout) -> Iterator[None]:
        self._layout = layout
        try:
            yield
        finally:
            self._angles.clear()
            self._query_scales.clear()
            self._adapter_choices = None

    def compute(self, node: Node, *inputs: Tensor) -> Sequence[Tensor]:
        """The node's outputs. None waits for the device, or has a shape that the host must read."""
        op = node.op
        match op, inputs:
            case Norm(), [x, *residual]:
                earlier = residual[0] if residual else None
                return self._kernels.norm(x, earlier, self._norms[op], node.scale)
            case Linear(), [x]:
                result = self._linear(x, op)
            case Attention(), [qkv]:
                result = self._attention(qkv, op)
            case Activation(), [x]:
                result = self._kernels.activation(x, op.name)
            case Experts(), [x, scores]:
                result = self._experts(x, scores, op)
            case GatedDelta(), [x, rates]:
                result = self._gated_delta(x, rates, op)
            case Embedding(), []:
                result = self._embed(op, node.scale)
            case Elementwise.ADD, [x, y]:
                result = x + y
            case Elementwise.MULTIPLY, [x, y]:
                result = x * _scaled(y, node.scale)
            case Elementwise.GATE, [x, gate]:
                result = x * gate.sigmoid()
            case Scalar(), [x]:
                result = x * self._vectors[op].to(x.dtype)
            case Part(start), [x]:
                result = x[:, start : start + node.outputs[0].parts[0]]
            case _:
                raise NotImplementedError(op)
        return [result]

    def logits(self, x: Tensor, head: Head, scale: float) -> Tensor:
        logits = self._weights.ranks.gather_columns(self._weights.head(x), head.embedding.rows)
        logits = _scaled(logits, scale)
        return torch.tanh(logits / head.cap) * head.cap if head.cap else logits

    def _embed(self, table: Embedding, scale: float) -> Tensor:
        layout = self._layout
        weights = self._weights
        if table is self._graph.position_table:
            rows = functional.embedding(layout.positions, weights.tables[table])
            if (type_table := self._graph.token_type_table) and layout.token_types is not None:
                rows += functional.embedding(layout.token_types, weights.tables[type_table])
            return rows
        rows = _scaled(functional.embedding(layout.tokens, weights.tables[table]), scale)
        if layout.image_vectors is not None and table is self._graph.embedding:
            rows[layout.image_rows] = layout.image_vectors.to(rows.dtype)
        return rows

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        modules = self._weights.linears[linear]
        out: Tensor = modules[0](x) if len(modules) == 1 else side_by_side(x, modules, len(x))
        if self._layout.adapters is not None and linear in self._weights.lora:
            lora = self._weights.lora[linear]
            self._adapter_choices = self._adapter_choices or lora.down.sort(self._layout.adapters)
            lora(x, out, self._adapter_choices)
        return self._summed(out, linear)

    def _experts(self, x: Tensor, scores: Tensor, op: Experts) -> Tensor:
        weights = self._weights
        activate = self._kernels.activation
        out = mix_experts(x, scores, op, weights.experts[op], weights.vectors[op], activate)
        return self._summed(out, op)

    def _summed(self, out: Tensor, op: Linear | Experts) -> Tensor:
        weights = self._weights
        return weights.ranks.all_reduce(out.contiguous()) if op in weights.row_split else out

    def _attention(self, qkv: Tensor, op: Attention) -> Tensor:
        blocks = self._cache.layers[op.layer]
        layout = self._cache.layout_of(op.layer, self._layout)
        if not op.sees_ahead:
            layout = layout._replace(ends=None)
        query_norm, key_norm = op.head_norms or (None, None)
        heads = Heads(
            op.shape.heads,
            op.gated,
            query_norm=self._norms.get(query_norm),
            key_norm=self._norms.get(key_norm),
            value_norm=self._norms.get(op.value_norm),
            angles=self._angles_of(op.rotary) if op.rotary else None,
            query_scales=self._scales_of(op.query_growth) if op.query_growth else None,
        )
        query = self._kernels.rotary(qkv, heads, blocks, layout)
        options = op.scale, op.window, op.cap, self._vectors.get(op)
        result = self._kernels.attention(query, blocks, layout, *options)
        if op.gated:
            pairs = torch.unflatten(qkv[:, : 2 * op.width], 1, (op.shape.heads, 2, -1))
            result = result * pairs[:, :, 1].sigmoid()
        return result.flatten(1)

    def _gated_delta(self, x: Tensor, rates: Tensor, op: GatedDelta) -> Tensor:
        channels, gates = torch.tensor_split(x, [op.channels], 1)
        rule = DeltaRule(*self._weights.deltas[op], op.key_heads, op.key_dim, op.value_dim)
        states = self._cache.states[op.layer]
        heads = self._kernels.linear_attention(channels, rates, rule, states, self._layout)
        normed, _ = self._kernels.norm(heads.flatten(0, 1), None, self._norms[op.norm])
        return (normed.view(gates.shape) * functional.silu(gates.float())).to(x.dtype)

    def _angles_of(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        if rotary not in self._angles:
            layout = self._layout
            frequencies, axes = self._rotaries[rotary]
            if rotary.short_context:
                assert layout.long_ropes is not None  # the cache's spec asks for them
                frequencies = frequencies.index_select(0, layout.long_ropes)
            positions = layout.positions[:, None]
            if layout.rope_positions is not None:
                positions = layout.rope_positions.index_select(1, axes)
            angles = positions * frequencies
            cos, sin = (_scaled(part, rotary.scale) for part in (angles.cos(), angles.sin()))
            self._angles[rotary] = cos, sin
        return self._angles[rotary]

    def _scales_of(self, growth: QueryGrowth) -> Tensor:
        if growth not in self._query_scales:
            periods = self._layout.positions // growth.period
            self._query_scales[growth] = 1 + growth.rate * periods.log1p()
        return self._query_scales[growth]

    def _bring_weights(self, node: Node) -> None:
        op = node.op
        norms: list[Norm | None] = []
        if isinstance(op, Norm | GatedDelta):
            norms = [op if isinstance(op, Norm) else op.norm]
        if isinstance(op, Attention):
            norms = [*(op.head_norms or ()), op.value_norm]
            if op.rotary and op.rotary not in self._rotaries:
                frequencies = torch.from_numpy(op.rotary.all_frequencies).to(self.device)
                axes = torch.tensor(op.rotary.axes, dtype=torch.int32, device=self.device)
                self._rotaries[op.rotary] = frequencies, axes
        if isinstance(op, Attention | Scalar) and op in self._weights.vectors:
            self._vectors[op] = self._weights.vectors[op].to(self.device)
        for norm in filter(None, norms):
            rows = self._weights.norms[norm].to(self.device)
            bias = rows[1] if norm.centered else None
            self._norms[norm] = NormWeights(rows[0], bias, norm.epsilon)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
