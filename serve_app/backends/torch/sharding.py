"""One rank's shard of a model, for tensor parallelism. It needs neither weights nor torch.

The split is Megatron's. Attention and an MLP each have a product before them, of which a rank
computes some outputs, and one after them, of which it takes those inputs. The ranks' results of
the second then add up to the whole. All else is the same on every rank.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from serve_app.arithmetic import ceil_div
from serve_app.engine.cache_spec import AttentionShape
from serve_app.errors import SetupError
from serve_app.models.graph import Graph, Node, Op, Value
from serve_app.models.ops import Activation, Attention, Experts, GatedDelta, Linear
from serve_app.weights.formats.slicing import Indices

_GROUPS = 256, 128, 64  # how many inputs of quantized weights may share a scale
_LEAST_GROUP = 32
_MOST_UNEVEN = 1.1  # the largest part against an equal one; the other ranks wait for it


class TensorCut(NamedTuple):
    """The rows that a rank has of a tensor."""

    rows: int  # of the whole
    kept: Indices


class Shard:
    """A `graph` at one rank's sizes, and which parts of the whole one's weights it has.

    `input_order` tells in which order a module keeps its inputs, or None if in their own.
    Raises SetupError if so many ranks cannot share the model.
    """

    def __init__(
        self,
        whole: Graph,
        rank: int,
        ranks: int,
        input_order: Callable[[Linear], Indices | None] = lambda linear: None,
    ) -> None:
        self.whole = whole
        self.rank = rank
        self._ranks = ranks
        self._input_order = input_order
        self.outputs: dict[str, Indices] = {}  # by module, for those that are split by outputs
        self.inputs: dict[str, Indices] = {}
        self.tensors: dict[str, TensorCut] = {}
        self.row_split: set[Linear | Experts] = set()  # each rank has a part of their sum
        self._ops: dict[Op, Op] = {}
        self._values: dict[Value, Value] = {}
        self._sources = {value: node for node in whole.nodes for value in node.outputs}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in whole.nodes:
            for value in node.inputs:
                self._readers[value].append(node)
        for node in whole.nodes:
            self._split(node)
        self.graph = copy.copy(whole)
        self.graph.nodes = [self._own_node(node) for node in whole.nodes]

    def inner_part(self, inner: int, order: Indices | None = None) -> Indices:
        """Of an MLP's inner width. Parts may differ a little, so as to end with whole groups."""
        if inner < self._ranks:
            raise self._refusal(f"its MLP's width of {inner}")
        parts = np.array_split(np.arange(inner).reshape(-1, self._unit(inner)), self._ranks)
        part = parts[self.rank].flatten()
        # With act-order, a group's inputs are scattered. But an MLP's can be taken in any order.
        return part if order is None else order[part]

    def _unit(self, inner: int) -> int:
        """The most inputs that can be kept together."""
        for group in _GROUPS:
            largest_part = ceil_div(inner // group, self._ranks) * group
            if inner % group == 0 and largest_part <= _MOST_UNEVEN * inner / self._ranks:
                return group
        is_enough = inner >= _LEAST_GROUP * self._ranks
        return _LEAST_GROUP if inner % _LEAST_GROUP == 0 and is_enough else 1

    def _split(self, node: Node) -> None:
        op = node.op
        if isinstance(op, Attention):
            self._split_attention(node, op)
        elif isinstance(op, GatedDelta):
            self._split_delta(node, op)
        elif isinstance(op, Activation) and self._is_between_products(node):
            self._split_mlp(node)
        elif isinstance(op, Experts):
            self._ops[op] = own = replace(op, inner=len(self.inner_part(op.inner)))
            self.row_split.add(own)

    def _split_attention(self, node: Node, op: Attention) -> None:
        heads, kv_heads, head_dim = op.shape
        own_heads = self._equal_part(heads, f"its {heads} attention heads")
        if self._ranks % kv_heads == 0:  # then several ranks have the same one
            own_kv_heads = own_heads[:1] // op.shape.group
        else:
            own_kv_heads = self._equal_part(kv_heads, f"its {kv_heads} KV heads")
        queries = _columns(own_heads, op.qkv_widths[0] // heads)
        keys = _columns(own_kv_heads, head_dim)
        self._cut_outputs(node.inputs[0], op.qkv_widths, [queries, keys, keys])
        self._cut_inputs(node.outputs[0], _columns(own_heads, head_dim))
        if op.sinks:
            self.tensors[op.sinks] = TensorCut(heads, own_heads)
        shape = AttentionShape(len(own_heads), len(own_kv_heads), head_dim)
        self._ops[op] = replace(op, shape=shape)

    def _split_delta(self, node: Node, op: GatedDelta) -> None:
        key_heads = self._equal_part(op.key_heads, f"its {op.key_heads} linear attention heads")
        value_heads = _columns(key_heads, op.value_heads // op.key_heads)
        keys = _columns(key_heads, op.key_dim)
        values = _columns(value_heads, op.value_dim)
        key_width = op.key_heads * op.key_dim
        widths = key_width, key_width, op.width, op.width
        channels_and_gates, rates = node.inputs
        self._cut_outputs(channels_and_gates, widths, [keys, keys, values, values])
        self._cut_outputs(rates, [op.value_heads] * 2, [value_heads] * 2)
        self._cut_inputs(node.outputs[0], values)
        channels = _side_by_side(widths[:3], [keys, keys, values])
        self.tensors[f"{op.name}.conv1d.weight"] = TensorCut(op.channels, channels)
        for name in ("A_log", "dt_bias"):
            self.tensors[f"{op.name}.{name}"] = TensorCut(op.value_heads, value_heads)
        self._ops[op] = replace(op, key_heads=len(key_heads), value_heads=len(value_heads))

    def _is_between_products(self, node: Node) -> bool:
        neighbours = [self._sources[node.inputs[0]], *self._readers[node.outputs[0]]]
        return all(isinstance(neighbour.op, Linear) for neighbour in neighbours)

    def _split_mlp(self, node: Node) -> None:
        [before], [after] = node.inputs, node.outputs
        down = self._reader_of(after)
        part = self.inner_part(down.inputs, self._input_order(down))
        halves = sum(before.parts) // down.inputs  # two if it is gated
        self._cut_outputs(before, [down.inputs] * halves, [part] * halves)
        self._cut_inputs(after, part)

    def _cut_outputs(self, value: Value, widths: Sequence[int], parts: Sequence[Indices]) -> None:
        """Of the product that gives `value`, keep a part of each of these `widths`."""
        linear = self._sources[value].op
        assert isinstance(linear, Linear)
        kept = _side_by_side(widths, parts)
        start = 0
        for name, outputs in linear.modules.items():
            self.outputs[name] = kept[(kept >= start) & (kept < start + outputs)] - start
            start += outputs
        modules = {name: len(self.outputs[name]) for name in linear.modules}
        self._ops[linear] = replace(linear, modules=modules)
        self._values[value] = Value(tuple(modules.values()))

    def _cut_inputs(self, value: Value, part: Indices) -> None:
        """Of the product that reads `value`."""
        linear = self._reader_of(value)
        self.inputs[linear.name] = part
        self._ops[linear] = own = replace(linear, inputs=len(part))
        self._values[value] = Value((len(part),))
        self.row_split.add(own)

    def _reader_of(self, value: Value) -> Linear:
        [reader] = self._readers[value]
        assert isinstance(reader.op, Linear)
        return reader.op

    def _own_node(self, node: Node) -> Node:
        return replace(
            node,
            op=self._ops.get(node.op, node.op),
            inputs=tuple(self._values.get(value, value) for value in node.inputs),
            outputs=tuple(self._values.get(value, value) for value in node.outputs),
        )

    def _equal_part(self, count: int, what: str) -> Indices:
        if count % self._ranks:
            raise self._refusal(what)
        each = count // self._ranks
        return np.arange(self.rank * each, (self.rank + 1) * each)

    def _refusal(self, what: str) -> SetupError:
        return SetupError(
            f"{self._ranks} ranks cannot share {what}; choose another 'gpu', "
            "or leave 'tensor_parallel' out to split it by layers"
        )


def vocabulary_part(vocabulary: int, rank: int, ranks: int) -> Indices:
    """The rows that a rank has of the head. All have as many, so the last may repeat a row."""
    count = ceil_div(vocabulary, ranks)
    return np.arange(rank * count, (rank + 1) * count).clip(max=vocabulary - 1)


def _columns(heads: Indices, width: int) -> Indices:
    return (heads[:, None] * width + np.arange(width)).flatten()


def _side_by_side(widths: Sequence[int], parts: Sequence[Indices]) -> Indices:
    starts = np.cumsum([0, *widths[:-1]])
    return np.concatenate([start + part for start, part in zip(starts, parts, strict=False)])
