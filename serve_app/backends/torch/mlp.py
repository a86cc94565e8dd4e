"""Activations, and mixtures of experts, in plain torch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from serve_app.models.ops import Activation, Experts

_QUICK_GELU_SLOPE = 1.702


def side_by_side(x: Tensor, modules: Iterable[nn.Module]) -> Tensor:
    parts: list[Tensor] = [module(x) for module in modules]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def activate(x: Tensor, activation: Activation, limit: float = 0.0) -> Tensor:
    match activation:
        case Activation.SWIGLU:
            gate, up = x.chunk(2, 1)
            return functional.silu(gate) * up
        case Activation.CLAMPED_SWIGLU:
            gate, up = x.chunk(2, 1)
            gate = gate.clamp(max=limit)
            return (up.clamp(-limit, limit) + 1) * (gate * torch.sigmoid(gate * _QUICK_GELU_SLOPE))
        case Activation.GEGLU:
            gate, up = x.chunk(2, 1)
            return functional.gelu(gate, approximate="tanh") * up
        case Activation.GELU:
            return functional.gelu(x)
        case Activation.GELU_TANH:
            return functional.gelu(x, approximate="tanh")


def mix_experts(x: Tensor, scores: Tensor, op: Experts, modules: Any, scales: Tensor) -> Tensor:
    """Runs each chosen expert once, on the rows that chose it. It waits to learn which those are.

    `modules` has each expert's gate and up, as one module or two, and then its down.
    """
    shares, chosen = scores.float().softmax(1).topk(op.top_k)
    if op.normalized:
        shares = shares / shares.sum(1, keepdim=True)
    shares = shares * scales[chosen]
    experts, choices = chosen.flatten().sort()
    counts = torch.bincount(experts, minlength=op.count).tolist()
    results = x.new_empty(len(choices), op.width)
    for (*gate_up, down), own in zip(modules, torch.split(choices, counts), strict=True):
        if len(own):
            both = side_by_side(x[own // op.top_k], gate_up)
            results[own] = down(activate(both, op.activation, op.limit))
    by_rank = results.view(len(x), op.top_k, op.width)
    return (by_rank * shares[..., None]).sum(1).to(x.dtype)
