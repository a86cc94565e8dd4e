"""A mixture of experts, in which the host never learns which were chosen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from serve_app.backends.torch.linear import side_by_side
from serve_app.models.ops import Experts


def mix_experts(
    x: Tensor,
    scores: Tensor,
    op: Experts,
    modules: Any,  # `GroupedLinear`: the gates and ups, as one or two, and then the downs
    scales: Tensor,
    activate: Callable[[Tensor, str, float], Tensor],
) -> Tensor:
    *gate_up, down = modules
    shares, chosen = scores.softmax(1, dtype=torch.float32).topk(op.top_k)
    if op.normalized:
        shares = shares / shares.sum(1, keepdim=True)
    shares = shares * scales[chosen]
    choices = down.sort(chosen.int().flatten())
    rows = len(x) * op.top_k
    both = side_by_side(x, gate_up, rows, choices=choices)
    hidden = activate(both, op.activation.name, op.limit)
    results: Tensor = down(hidden, x.new_empty(rows, op.width), choices)
    by_rank = results.view(len(x), op.top_k, op.width)
    return (by_rank * shares[..., None]).sum(1).to(x.dtype)
