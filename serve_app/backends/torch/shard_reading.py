"""Reading one rank's shard, as if it were the checkpoint and the adapters of a smaller model."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.experts import read_expert_stacks
from serve_app.backends.reading import checked_adapters, read_linear
from serve_app.backends.torch.sharding import Shard
from serve_app.errors import SetupError
from serve_app.models.graph import Graph
from serve_app.models.ops import Experts, Linear
from serve_app.weights.checkpoint import Checkpoint
from serve_app.weights.formats.base import LinearWeight
from serve_app.weights.formats.slicing import Indices, input_order, take_inputs, take_outputs
from serve_app.weights.lora import Adapter, LowRank

_PROJECTIONS = "gate", "up", "down"
_EXPERT_MODULE = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj")


def open_shard(graph: Graph, context: LoadContext, rank: int) -> Shard:
    """Raises SetupError if a cut would split a group of weights that cannot be split."""
    checkpoint = context.checkpoint
    ranks = context.config.rank_count

    def order_of(linear: Linear) -> Indices | None:
        [weight] = read_linear(checkpoint, linear)
        return input_order(weight)

    shard = Shard(graph, rank, ranks, order_of)
    shapes = graph.module_shapes
    cuts = [(name, shapes[name], part) for name, part in shard.inputs.items()]
    for op in graph.ops(Experts):
        if checkpoint.has_module(name := f"{op.name}.0.down_proj"):
            cuts.append((name, (op.width, op.inner), shard.inner_part(op.inner)))
    for name, shape, part in cuts:
        weight = checkpoint.linear(name, *shape)  # which reads none of its codes
        try:
            take_inputs(weight, part, keeps_bias=False)
        except SetupError as error:
            raise SetupError(f"{ranks} ranks cannot share {name}: {error}") from None
    return shard


def shard_context(context: LoadContext, shard: Shard) -> LoadContext:
    """With the weights and the adapters that fit `shard.graph`."""
    whole = zip(context.adapters, checked_adapters(context, shard.whole), strict=True)
    adapters = {name: _cut_adapter(adapter, shard) for name, adapter in whole}
    checkpoint = ShardCheckpoint(context.checkpoint, shard)
    return replace(context, checkpoint=checkpoint, adapters=adapters)


class ShardCheckpoint:
    """A `Checkpoint` that cuts another's tensors as they are read.

    Experts appear as modules of their own, however they are stored.
    """

    def __init__(self, whole: Checkpoint, shard: Shard) -> None:
        self.path = whole.path
        self.files = whole.files
        self.config = whole.config
        self.tensor_names = whole.tensor_names
        self.quantized_modules = whole.quantized_modules
        self._whole = whole
        self._shard = shard
        self._shapes = shard.whole.module_shapes
        self._experts = {op.name: op for op in shard.whole.ops(Experts)}
        # A layer's experts may be one tensor, which is to be read once.
        self._layer_experts = lru_cache(1)(self._cut_experts)

    def has_module(self, module: str) -> bool:
        return bool(self._expert_match(module)) or self._whole.has_module(module)

    def tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if cut := self._shard.tensors.get(name):
            return self._whole.tensor(name, (cut.rows, *shape[1:]))[cut.kept]
        return self._whole.tensor(name, shape)

    def linear(self, module: str, outputs: int, inputs: int) -> LinearWeight:
        if match := self._expert_match(module):
            layer, index, projection = match.groups()
            return self._layer_experts(layer)[int(index)][_PROJECTIONS.index(projection)]
        weight = self._whole.linear(module, *self._shapes.get(module, (outputs, inputs)))
        if module in self._shard.outputs:
            return take_outputs(weight, self._shard.outputs[module])
        if module in self._shard.inputs:
            return self._take_inputs(weight, self._shard.inputs[module])
        return weight

    def _expert_match(self, module: str) -> re.Match[str] | None:
        match = _EXPERT_MODULE.fullmatch(module)
        return match if match and match[1] in self._experts else None

    def _cut_experts(self, layer: str) -> list[list[LinearWeight]]:
        op = self._experts[layer]
        experts = []
        for stacks in read_expert_stacks(self._whole, op):
            gate, up, down = (weight for stack in stacks for weight in stack)
            part = self._shard.inner_part(op.inner, input_order(down))
            gate, up = take_outputs(gate, part), take_outputs(up, part)
            experts.append([gate, up, self._take_inputs(down, part)])
        return experts

    def _take_inputs(self, weight: LinearWeight, part: Indices) -> LinearWeight:
        """The ranks' results are summed, so only one may add the bias."""
        return take_inputs(weight, part, keeps_bias=self._shard.rank == 0)


def _cut_adapter(adapter: Adapter, shard: Shard) -> Adapter:
    everything = slice(None)
    return {
        name: LowRank(
            down=pair.down[:, shard.inputs.get(name, everything)],
            up=pair.up[shard.outputs.get(name, everything)],
        )
        for name, pair in adapter.items()
    }
