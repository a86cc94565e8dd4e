"""A family's forward pass as data. Its weights and its cache are read off that."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeAlias, TypeVar

from serve_app.engine.cache_spec import CacheSpec
from serve_app.errors import UnsupportedError
from serve_app.models.ops import (
    Activation,
    Attention,
    Embedding,
    Experts,
    Family,
    GatedDelta,
    Head,
    Linear,
    Norm,
    Projections,
    Scalar,
)
from serve_app.models.vision import WithImages


class Elementwise(Enum):
    """An op on two values."""

    ADD = auto()
    MULTIPLY = auto()
    GATE = auto()


@dataclass(frozen=True)
class Part:
    """The op that takes some of a value's columns."""

    start: int


Weighted: TypeAlias = Embedding | Norm | Linear | Attention | GatedDelta | Experts | Scalar | Head
Op: TypeAlias = Weighted | Activation | Elementwise | Part
Kind = TypeVar("Kind", bound=Op)

_LANES = 16
_ALIGNMENT = 32  # the kernels pad each module's outputs to this, and cannot pad inside a module


@dataclass(frozen=True, eq=False)
class Value:
    """The result of an op: [tokens, width]."""

    parts: tuple[int, ...]  # its width, by the module that gives each part


@dataclass(frozen=True)
class Node:
    """One call of an op."""

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scale: float = 1.0


class Graph:
    """The ops that a family calls, in order. It is the `Ops` that only takes notes.

    It ends in logits if the model `generates`, and else in the last hidden states.
    """

    def __init__(self, family: Family, generates: bool = True) -> None:
        self.nodes: list[Node] = []
        self.position_table: Embedding | None = None
        self.token_type_table: Embedding | None = None
        self.images = family.images if isinstance(family, WithImages) else None
        self.hidden = family.forward(self)
        if generates:
            family.logits(self, self.hidden)

    def ops(self, kind: type[Kind]) -> list[Kind]:
        return [node.op for node in self.nodes if isinstance(node.op, kind)]

    def scale_of(self, op: Op) -> float:
        return next(node.scale for node in self.nodes if node.op is op)

    @property
    def embedding(self) -> Embedding:
        return self.token_tables[0]

    @property
    def token_tables(self) -> list[Embedding]:
        """The embedding, and any others with a row for each token id."""
        return [table for table in self.ops(Embedding) if table is not self.position_table]

    @property
    def head(self) -> Head | None:
        return next(iter(self.ops(Head)), None)

    @property
    def norms(self) -> list[Norm]:
        head_norms = [norm for op in self.ops(Attention) for norm in op.head_norms or ()]
        value_norms = [op.value_norm for op in self.ops(Attention) if op.value_norm]
        return self.ops(Norm) + head_norms + value_norms + [op.norm for op in self.ops(GatedDelta)]

    @property
    def module_shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each linear module."""
        return {
            name: (outputs, linear.inputs)
            for linear in self.ops(Linear)
            for name, outputs in linear.modules.items()
        }

    @property
    def cache_spec(self) -> CacheSpec:
        layers = [op for op in self.ops(Attention) if op.projections is not Projections.Q]
        if not layers[0].causal:
            return CacheSpec.of_encoder(layers[0].shape)
        spec = CacheSpec.paged((op.shape, op.window) for op in layers)
        if deltas := self.ops(GatedDelta):
            size = max(op.state_size for op in deltas)
            spec = replace(spec, can_undo_step=False, state_layers=len(deltas), state_size=size)
        rotary = layers[0].rotary
        return replace(
            spec, short_context=rotary.short_context if rotary else None, images=self.images
        )

    def embed(self, embedding: Embedding, scale: float = 1.0) -> Value:
        return self._add(embedding, (), (embedding.width,), scale)

    def embed_positions(self, embedding: Embedding, token_types: Embedding | None = None) -> Value:
        self.position_table = embedding
        self.token_type_table = token_types
        return self._add(embedding, (), (embedding.width,))

    def add_norm(
        self, x: Value, residual: Value | None, norm: Norm, scale: float = 1.0
    ) -> tuple[Value, Value]:
        if residual is None:
            return self._add(norm, (x,), x.parts), x
        normed = Value(x.parts)
        total = Value(x.parts)
        self.nodes.append(Node(norm, (x, residual), (normed, total), scale))
        return normed, total

    def linear(self, x: Value, linear: Linear) -> Value:
        return self._add(linear, (x,), tuple(linear.modules.values()))

    def attention(self, qkv: Value, attention: Attention) -> Value:
        _check_split(qkv, attention.qkv_widths)
        return self._add(attention, (qkv,), (attention.width,))

    def gated_delta(self, x: Value, rates: Value, delta: GatedDelta) -> Value:
        if (
            delta.key_dim % _LANES
            or delta.value_dim % _LANES
            or delta.value_heads % delta.key_heads
        ):
            raise UnsupportedError(
                f"its linear attention needs whole groups of heads, a multiple of {_LANES} wide"
            )
        return self._add(delta, (x, rates), (delta.width,))

    def activate(self, x: Value, activation: Activation) -> Value:
        if activation in (Activation.GELU, Activation.GELU_TANH):
            return self._add(activation, (x,), x.parts)
        half = sum(x.parts) // 2
        _check_split(x, (half, half))
        return self._add(activation, (x,), (half,))

    def experts(self, x: Value, scores: Value, experts: Experts) -> Value:
        if not 0 < experts.top_k <= experts.count:
            raise UnsupportedError(f"it cannot choose {experts.top_k} of {experts.count} experts")
        return self._add(experts, (x, scores), x.parts)

    def add(self, x: Value, y: Value) -> Value:
        return self._add(Elementwise.ADD, (x, y), x.parts)

    def multiply(self, x: Value, y: Value, scale: float = 1.0) -> Value:
        return self._add(Elementwise.MULTIPLY, (x, y), x.parts, scale)

    def gate(self, x: Value, gate: Value) -> Value:
        return self._add(Elementwise.GATE, (x, gate), x.parts)

    def rescale(self, x: Value, factor: Scalar) -> Value:
        return self._add(factor, (x,), x.parts)

    def part(self, x: Value, start: int, width: int) -> Value:
        return self._add(Part(start), (x,), (width,))

    def logits(self, x: Value, head: Head, scale: float = 1.0) -> Value:
        return self._add(head, (x,), (head.embedding.rows,), scale)

    def _add(
        self, op: Op, inputs: tuple[Value, ...], parts: tuple[int, ...], scale: float = 1.0
    ) -> Value:
        output = Value(parts)
        self.nodes.append(Node(op, inputs, (output,), scale))
        return output


def _check_split(value: Value, widths: tuple[int, ...]) -> None:
    if value.parts != widths and any(width % _ALIGNMENT for width in widths):
        raise UnsupportedError(
            f"a module of it has parts of {list(widths)} outputs, not multiples of {_ALIGNMENT}"
        )
