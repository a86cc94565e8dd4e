"""A forward pass as stages, each on one device, so that each can be a CUDA graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.kernels import Kernels
from serve_app.backends.torch.ops import TorchOps
from serve_app.backends.torch.weights import TorchWeights
from serve_app.kernels.layout import Layout
from serve_app.models.graph import Graph, Node, Value
from serve_app.models.ops import Attention, Embedding, Experts, GatedDelta, Head, Linear

Layouts: TypeAlias = Mapping[torch.device, Layout]


class Stage(NamedTuple):
    """From the values that the stage before has left, to those that later ones need."""

    device: torch.device
    run: Callable[[Layouts, Sequence[Tensor]], Sequence[Tensor]]


class Forward(NamedTuple):
    """A model's forward pass. Its last layers leave one value, for the layout's `logit_rows`."""

    layers: Sequence[Stage]
    head: Stage  # from that to the result
    kernels: Kernels
    kernel_names: Sequence[str]  # those that it calls
    is_native: bool = True  # else its layers compute the logits, and know adapters from the host


def run_stages(
    stages: Sequence[Stage], layouts: Layouts, values: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    for stage in stages:
        values = stage.run(layouts, [value.to(stage.device) for value in values])
    return values


def no_head(device: torch.device) -> Stage:
    return Stage(device, lambda layouts, values: values)


def family_forward(graph: Graph, weights: TorchWeights, cache: TorchCache) -> Forward:
    """A family's recorded ops, cut wherever the next matrix or cache is on another device."""
    kernels = Kernels()
    nodes = [node for node in graph.nodes if not isinstance(node.op, Head)]
    devices = _place(nodes, weights, cache)
    last_uses = {value: node for node in nodes for value in (*node.outputs, *node.inputs)}
    del last_uses[graph.hidden]
    layers = []
    alive: list[Value] = []
    for device, placed in groupby(zip(devices, nodes, strict=True), key=lambda pair: pair[0]):
        own = [node for _, node in placed]
        ops = TorchOps(graph, own, device, weights, cache, kernels)
        walk = _Walk(ops, own, alive, last_uses, is_last=own[-1] is nodes[-1])
        layers.append(Stage(device, walk.run))
        alive = walk.outputs
    home = devices[0]
    head = no_head(home)
    if graph.head:
        ops = TorchOps(graph, [], home, weights, cache, kernels)
        head = Stage(home, partial(_run_head, ops, graph.head, graph.scale_of(graph.head)))
    names = ["attention", "rotary", "norm", "activation"]
    if graph.ops(GatedDelta):
        names.append("linear_attention")
    return Forward(layers, head, kernels, names)


def _place(nodes: Sequence[Node], weights: TorchWeights, cache: TorchCache) -> list[torch.device]:
    """An op with no large weights stays where the one before it was."""
    devices = []
    for node in nodes:
        if isinstance(node.op, Embedding | Linear | Experts | GatedDelta):
            device = weights.op_devices[node.op]
        elif isinstance(node.op, Attention):
            device = cache.devices[node.op.layer]  # which may be an earlier layer's
        devices.append(device)
    return devices


def _run_head(
    ops: TorchOps, head: Head, scale: float, layouts: Layouts, values: Sequence[Tensor]
) -> Sequence[Tensor]:
    return [ops.logits(values[0], head, scale)]


class _Walk:
    """One stage's ops in order. A value is dropped after its last use, which frees its memory."""

    def __init__(
        self,
        ops: TorchOps,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        last_uses: Mapping[Value, Node],
        is_last: bool,
    ) -> None:
        self._ops = ops
        self._inputs = inputs
        self._is_last = is_last
        self._steps = [
            (node, {v for v in (*node.inputs, *node.outputs) if last_uses.get(v) is node})
            for node in nodes
        ]
        dropped = {value for _, ended in self._steps for value in ended}
        made = [value for node in nodes for value in node.outputs]
        self.outputs = [value for value in (*inputs, *made) if value not in dropped]

    def run(self, layouts: Layouts, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        layout = layouts[self._ops.device]
        values = dict(zip(self._inputs, inputs, strict=True))
        with self._ops.step(layout):
            for node, ended in self._steps:
                results = self._ops.compute(node, *(values[value] for value in node.inputs))
                values.update(zip(node.outputs, results, strict=False))
                for value in ended:
                    del values[value]
        outputs = [values[value] for value in self.outputs]
        return [outputs[0].index_select(0, layout.logit_rows)] if self._is_last else outputs
