"""Loading a family's weights, and its adapters, onto torch devices."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.experts import read_expert_stacks
from serve_app.backends.cpu.packing import Packer, stacks
from serve_app.backends.parameters import (
    DeltaWeights,
    read_delta,
    read_norms,
    read_other_tables,
    read_vectors,
)
from serve_app.backends.reading import (
    checked_adapters,
    merge_adapter,
    read_embedding_and_head,
    read_linear,
    read_table,
)
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.linear import DenseLinear, GroupedLinear, QuantizedLinear
from serve_app.backends.torch.lora import Adapters
from serve_app.backends.torch.packing import from_matrix, rounded_to_float8
from serve_app.backends.torch.placement import layer_of, place_layers
from serve_app.backends.torch.product_checks import use_grouped_kernels, use_product_kernels
from serve_app.backends.torch.sharding import vocabulary_part
from serve_app.errors import SetupError
from serve_app.heap import return_free_memory
from serve_app.models.graph import Graph, Op
from serve_app.models.ops import Embedding, Experts, GatedDelta, Linear, Norm
from serve_app.weights.arrays import to_torch
from serve_app.weights.formats.base import Dense, LinearWeight
from serve_app.weights.formats.slicing import take_outputs
from serve_app.weights.lora import Adapter


class TorchWeights:
    """The weights of each op, each on the device of its layer.

    The embedding, the head and all else outside the layers are on the first device. Each
    module goes to its device as soon as it is read, so the host never holds the whole model.
    """

    def __init__(
        self, graph: Graph, context: LoadContext, devices: Devices, dtype: torch.dtype
    ) -> None:
        self._context = context
        self._devices = devices
        self._dtype = dtype
        self.ranks = devices.ranks
        self.row_split: set[Linear | Experts] = set()  # each rank has a part of their sum
        self._packer = Packer(context)
        checkpoint = context.checkpoint
        adapters = checked_adapters(context, graph)
        self._home = devices.all[0]
        self.layer_devices = place_layers(graph, context, devices, dtype)
        self.op_devices = self._place_ops(graph)
        self.embedding, self.head = self._load_tables(graph)
        # A linear op has one module, or else one for each of the checkpoint's.
        self.linears = {linear: self._load_linear(linear) for linear in graph.ops(Linear)}
        # So have the experts' gates and ups, which their downs follow.
        self.experts = {op: self._load_experts(op) for op in graph.ops(Experts)}
        token_tables = self.embedding, *map(self._load_table, read_other_tables(checkpoint, graph))
        self.tables: dict[Embedding, Tensor] = {
            table: module.weight
            for table, module in zip(graph.token_tables, token_tables, strict=True)
        }
        for table in (graph.position_table, graph.token_type_table):
            if table and (values := read_table(checkpoint, table)) is not None:
                self.tables[table] = to_torch(values).to(self._home, dtype)
        self._load_small_weights(graph)
        use_product_kernels(self.modules, devices)
        use_grouped_kernels("experts", self.modules, devices, dtype)
        self.set_adapters(adapters)

    def set_adapters(self, adapters: Sequence[Adapter]) -> None:
        lora: dict[Linear, Adapters] = {}
        for linear in self.linears:
            *starts, outputs = accumulate(linear.modules.values(), initial=0)
            first_outputs = dict(zip(linear.modules, starts, strict=True))
            pairs = [merge_adapter(adapter, first_outputs, outputs) for adapter in adapters]
            if any(pairs):
                lora[linear] = Adapters(pairs, self._dtype).to(self.device_of(linear.name))
        use_grouped_kernels("adapters", nn.ModuleList(lora.values()), self._devices, self._dtype)
        self.lora = lora

    @property
    def modules(self) -> nn.Module:
        layers = [*self.linears.values(), *self.experts.values()]
        return nn.ModuleList([self.embedding, self.head, *layers])

    def device_of(self, name: str) -> torch.device:
        layer = layer_of(name)
        return self._home if layer is None else self.layer_devices[layer]

    def _place_ops(self, graph: Graph) -> dict[Op, torch.device]:
        """Each is where the last linear op before it is."""
        places = {}
        device = self._home
        for node in graph.nodes:
            device = self.device_of(node.op.name) if isinstance(node.op, Linear) else device
            places[node.op] = device
        return places

    def _load_small_weights(self, graph: Graph) -> None:
        checkpoint = self._context.checkpoint
        self.norms: dict[Norm, Tensor] = {}
        for norm, values in read_norms(checkpoint, graph).items():
            # With an offset, 16 bits would lose most of what the stored weight says.
            dtype = torch.float32 if norm.offset else self._dtype
            self.norms[norm] = torch.from_numpy(values).to(self.device_of(norm.name), dtype)
        places = self.op_devices
        self.vectors = {
            op: torch.from_numpy(values).to(places[op])
            for op, values in read_vectors(checkpoint, graph).items()
        }
        self.deltas = {
            op: DeltaWeights(
                *(torch.from_numpy(w).to(places[op]) for w in read_delta(checkpoint, op))
            )
            for op in graph.ops(GatedDelta)
        }

    def _load_tables(self, graph: Graph) -> tuple[DenseLinear, nn.Module]:
        weights = read_embedding_and_head(self._context.checkpoint, graph)
        embedding = self._load_table(weights[0])
        head = weights[-1]
        if self.ranks.count > 1:
            rows = vocabulary_part(head.outputs, self.ranks.index, self.ranks.count)
            head = take_outputs(head, rows)
        keeps_floats = self._context.config.quantize in ("none", "fp8")
        if not graph.head or (head is weights[0] and keeps_floats):
            return embedding, embedding
        return embedding, self._load([head], self._home, is_table=True, keeps_floats=keeps_floats)

    def _load_table(self, weight: LinearWeight) -> DenseLinear:
        """Looking a token up takes floats, so an embedding is never quantized."""
        if not isinstance(weight, Dense):
            raise SetupError("its embedding is quantized, which only a CPU can read")
        return self._load_floats([weight], self._home)

    def _load_linear(self, linear: Linear) -> nn.ModuleList:
        return_free_memory()
        own_stacks = stacks(read_linear(self._context.checkpoint, linear))
        device = self.device_of(linear.name)
        return nn.ModuleList(
            self._load(stack, device, keeps_floats=linear.keeps_floats) for stack in own_stacks
        )

    def _load_experts(self, op: Experts) -> nn.ModuleList:
        return_free_memory()
        experts = read_expert_stacks(self._context.checkpoint, op)
        device = self.device_of(op.name)
        return nn.ModuleList(
            GroupedLinear([self._load(stack, device).packed for stack in same_part])
            for same_part in zip(*experts, strict=True)
        )

    def _load(
        self,
        stack: Sequence[LinearWeight],
        device: torch.device,
        is_table: bool = False,
        keeps_floats: bool = False,
    ) -> DenseLinear | QuantizedLinear:
        quantize = self._context.config.quantize
        floats = [weight for weight in stack if isinstance(weight, Dense)]
        if floats and (keeps_floats or quantize == "none"):
            return self._load_floats(floats, device)
        if floats and quantize == "fp8":
            dense = self._load_floats(floats, device)
            return QuantizedLinear(rounded_to_float8(dense.weight, dense.bias), self._dtype)
        widths = [weight.outputs for weight in stack]
        matrix = self._packer.pack(stack, is_table)
        weight = from_matrix(matrix, widths, stack[0].inputs, self._dtype)
        return QuantizedLinear(weight, self._dtype).to(device)

    def _load_floats(self, stack: Sequence[Dense], device: torch.device) -> DenseLinear:
        # A CPU computes in float32, but `dtype` rounds the weights there too.
        asked = self._context.config.dtype
        rounded = self._dtype if asked == "auto" else getattr(torch, asked)
        return DenseLinear(stack, rounded).to(device, self._dtype)


def buffer_bytes(module: nn.Module) -> int:
    return sum(buffer.nbytes for buffer in module.buffers())
