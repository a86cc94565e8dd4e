"""Choosing each layer's device before its weights are read, so that none waits on the host."""

import re
from collections import Counter

import torch

from serve_app.backends.context import LoadContext
from serve_app.backends.reading import read_linear
from serve_app.backends.torch.devices import Devices
from serve_app.models.graph import Graph
from serve_app.models.ops import Experts, Linear
from serve_app.planning.memory import rounded_bits
from serve_app.weights.formats.base import LOADED_BITS, BlockQuantized, GroupQuantized, LinearWeight

_RECORD_BITS = 32  # of a group's scale and zero point


def place_layers(
    graph: Graph, context: LoadContext, devices: Devices, dtype: torch.dtype
) -> list[torch.device]:
    """Each layer's device. All else goes on the first, which leaves that one less room."""
    layers = {layer_of(op.name) for op in graph.ops(Linear)} - {None}
    if devices.ranks.count > 1:  # a rank has one GPU, and the plan has checked its shard's size
        return devices.all * len(layers)
    float_bits = 8 * dtype.itemsize
    quantize = context.config.quantize
    matrix_bits = float_bits if quantize == "none" else rounded_bits(quantize, on_gpu=True)
    checkpoint = context.checkpoint
    bits: Counter[int | None] = Counter()
    has_own_head = graph.head is not None and not graph.head.tied
    for table in graph.token_tables + [graph.embedding] * has_own_head:
        bits[None] += table.rows * table.width * float_bits
    for linear in graph.ops(Linear):
        for weight in read_linear(checkpoint, linear):
            bits[layer_of(linear.name)] += _bits(weight, matrix_bits)
    for op in graph.ops(Experts):
        matrix = int(op.inner * op.width * matrix_bits)
        first = f"{op.name}.0.gate_proj"
        if checkpoint.has_module(first):
            matrix = _bits(checkpoint.linear(first, op.inner, op.width), matrix_bits)
        bits[layer_of(op.name)] += 3 * op.count * matrix
    rest = bits.pop(None) // 8
    return devices.place([size // 8 for size in bits.values()], rest, context.config.gpu_split)


def layer_of(name: str) -> int | None:
    number = re.search(r"\.(\d+)\.", name)
    return int(number[1]) if number else None


def _bits(weight: LinearWeight, float_bits: float) -> int:
    """What it takes on a GPU. `float_bits` is what a weight that is stored as a float takes."""
    count = weight.outputs * weight.inputs
    if isinstance(weight, GroupQuantized):
        codes = count * (4 if weight.bits <= 4 else 8)
        return codes + _RECORD_BITS * weight.scales.size
    if isinstance(weight, BlockQuantized):
        _, bits = LOADED_BITS.get(weight.number_type, (8, 8))  # FP8's scales are few
        return int(count * bits)
    return int(count * float_bits)
