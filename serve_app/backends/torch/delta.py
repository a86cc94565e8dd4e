"""Linear attention by the gated delta rule, in plain torch and in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.backends.parameters import DeltaWeights
from serve_app.kernels.reference import StateGroup
from serve_app.models.ops import GatedDelta

_BLOCK = 64  # tokens that are solved together
_EPSILON = 1e-6  # of the queries' and keys' lengths


def gated_delta(
    x: Tensor,  # [tokens, channels]
    rates: Tensor,  # [tokens, 2 * value heads]
    op: GatedDelta,
    weights: DeltaWeights[Tensor],
    states: Tensor,  # [slots, state size]
    groups: list[StateGroup],
) -> Tensor:
    """[tokens, value heads, value_dim], before the norm."""
    strengths, steps = rates.float().chunk(2, 1)
    strengths = strengths.sigmoid()
    log_decays = weights.rates * functional.softplus(steps + weights.biases)
    out = x.new_empty(len(x), op.value_heads, op.value_dim)
    for group in groups:
        rows, old, new = (tensor.to(x.device) for tensor in group)
        matrices, earlier = torch.tensor_split(states[old], [op.key_dim * op.width], 1)
        inputs = torch.cat([earlier.view(len(rows), op.taps - 1, op.channels), x[rows].float()], 1)
        convolved = (inputs.unfold(1, op.taps, 1) * weights.convolution.T).sum(-1)
        query, key, value = _heads(functional.silu(convolved), op)
        matrices = matrices.view(len(rows), op.value_heads, op.key_dim, op.value_dim)
        operands = query, key, value, strengths[rows][..., None], log_decays[rows][..., None]
        for start in range(0, rows.shape[1], _BLOCK):
            block = [operand[:, start : start + _BLOCK].transpose(1, 2) for operand in operands]
            result, matrices = _solve_block(matrices, *block)
            out[rows[:, start : start + _BLOCK]] = result.transpose(1, 2).to(out.dtype)
        states[new] = torch.cat([matrices.flatten(1), inputs[:, rows.shape[1] :].flatten(1)], 1)
    return out


def _heads(channels: Tensor, op: GatedDelta) -> tuple[Tensor, Tensor, Tensor]:
    """Each is [sequences, tokens, value heads, width]."""
    both, value = torch.tensor_split(channels, [op.channels - op.width], -1)
    both = torch.unflatten(both, -1, (-1, op.key_dim))
    both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + _EPSILON)
    query, key = both.repeat_interleave(op.value_heads // op.key_heads, -2).chunk(2, -2)
    return query * op.key_dim**-0.5, key, torch.unflatten(value, -1, (-1, op.value_dim))


def _solve_block(
    matrices: Tensor, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The results of some tokens, [sequences, heads, tokens, width], and the matrices after them.

    Each token's update depends on the earlier ones', which makes a triangular system.
    """
    since_start = log_decay.cumsum(-2)
    between = (since_start - since_start.mT).tril().exp().tril()
    targets = strength * (value - since_start.exp() * (key @ matrices))
    overlaps = strength * (key @ key.mT) * between
    updates = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
    result = since_start.exp() * (query @ matrices) + (query @ key.mT * between) @ updates
    whole = since_start[..., -1:, :]
    return result, whole.exp() * matrices + (key * (whole - since_start).exp()).mT @ updates
