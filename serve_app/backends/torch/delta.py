"""Linear attention by the gated delta rule, in plain torch and in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.kernels.layout import Layout
from serve_app.kernels.reference import DELTA_EPSILON, DeltaRule

_BLOCK = 64  # tokens that are solved together


def gated_delta(
    x: Tensor,  # [tokens, channels]
    rates: Tensor,  # [tokens, 2 * value heads]
    rule: DeltaRule,
    states: Tensor,  # [slots, state size]
    layout: Layout,
) -> Tensor:
    """[tokens, value heads, value_dim], before the norm."""
    taps, channels = rule.convolution.shape
    heads = len(rule.rates)
    strengths, steps = rates.float().chunk(2, 1)
    strengths = strengths.sigmoid()
    log_decays = rule.rates * functional.softplus(steps + rule.biases)
    out = x.new_empty(len(x), heads, rule.value_dim)
    matrix_numbers = heads * rule.key_dim * rule.value_dim
    for rows, old, new in layout.state_groups:
        matrices, earlier = torch.tensor_split(states[old], [matrix_numbers], 1)
        inputs = torch.cat([earlier.view(len(rows), taps - 1, channels), x[rows].float()], 1)
        convolved = (inputs.unfold(1, taps, 1) * rule.convolution.T).sum(-1)
        query, key, value = _heads(functional.silu(convolved), rule)
        matrices = matrices.view(len(rows), heads, rule.key_dim, rule.value_dim)
        operands = query, key, value, strengths[rows][..., None], log_decays[rows][..., None]
        for start in range(0, rows.shape[1], _BLOCK):
            block = [operand[:, start : start + _BLOCK].transpose(1, 2) for operand in operands]
            result, matrices = _solve_block(matrices, *block)
            out[rows[:, start : start + _BLOCK]] = result.transpose(1, 2).to(out.dtype)
        states[new] = torch.cat([matrices.flatten(1), inputs[:, rows.shape[1] :].flatten(1)], 1)
    return out


def _heads(channels: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """Each is [sequences, tokens, value heads, width]."""
    both, value = torch.tensor_split(channels, [2 * rule.key_heads * rule.key_dim], -1)
    both = torch.unflatten(both, -1, (-1, rule.key_dim))
    both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + DELTA_EPSILON)
    query, key = both.repeat_interleave(len(rule.rates) // rule.key_heads, -2).chunk(2, -2)
    return query * rule.key_dim**-0.5, key, torch.unflatten(value, -1, (-1, rule.value_dim))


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
