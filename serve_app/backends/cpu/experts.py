"""Finding a layer's experts in a checkpoint, as ordinary linear modules."""

from collections.abc import Sequence
from typing import NamedTuple

from serve_app.backends.cpu.packing import stacks
from serve_app.models.ops import Experts
from serve_app.weights.checkpoint import Checkpoint
from serve_app.weights.formats.base import Dense, LinearWeight


class Expert(NamedTuple):
    """One expert's weights."""

    gate: LinearWeight
    up: LinearWeight
    down: LinearWeight


def read_expert_stacks(checkpoint: Checkpoint, op: Experts) -> list[list[Sequence[LinearWeight]]]:
    """Each expert's gate and up, as one stack if every expert allows it, and last its down."""
    experts = _read_experts(checkpoint, op)
    if all(len(stacks([gate, up])) == 1 for gate, up, _ in experts):
        return [[[gate, up], [down]] for gate, up, down in experts]
    return [[[gate], [up], [down]] for gate, up, down in experts]


def _read_experts(checkpoint: Checkpoint, op: Experts) -> list[Expert]:
    if not checkpoint.has_module(f"{op.name}.0.gate_proj"):
        return (_from_interleaved if op.interleaved else _from_stacked)(checkpoint, op)
    return [
        Expert(
            checkpoint.linear(f"{op.name}.{index}.gate_proj", op.inner, op.width),
            checkpoint.linear(f"{op.name}.{index}.up_proj", op.inner, op.width),
            checkpoint.linear(f"{op.name}.{index}.down_proj", op.width, op.inner),
        )
        for index in range(op.count)
    ]


def _from_stacked(checkpoint: Checkpoint, op: Experts) -> list[Expert]:
    """All experts in one tensor, as transformers holds them and newer checkpoints store them."""
    gate_ups = checkpoint.tensor(f"{op.name}.gate_up_proj", (op.count, 2 * op.inner, op.width))
    downs = checkpoint.tensor(f"{op.name}.down_proj", (op.count, op.width, op.inner))
    return [
        Expert(Dense.of(gate_up[: op.inner]), Dense.of(gate_up[op.inner :]), Dense.of(down))
        for gate_up, down in zip(gate_ups, downs, strict=True)
    ]


def _from_interleaved(checkpoint: Checkpoint, op: Experts) -> list[Expert]:
    gate_ups = checkpoint.tensor(f"{op.name}.gate_up_proj", (op.count, op.width, 2 * op.inner))
    biases = checkpoint.tensor(f"{op.name}.gate_up_proj_bias", (op.count, 2 * op.inner))
    downs = checkpoint.tensor(f"{op.name}.down_proj", (op.count, op.inner, op.width))
    down_biases = checkpoint.tensor(f"{op.name}.down_proj_bias", (op.count, op.width))
    return [
        Expert(
            Dense.of(gate_up.T[0::2], bias[0::2]),
            Dense.of(gate_up.T[1::2], bias[1::2]),
            Dense.of(down.T, down_bias),
        )
        for gate_up, bias, down, down_bias in zip(gate_ups, biases, downs, down_biases, strict=True)
    ]
