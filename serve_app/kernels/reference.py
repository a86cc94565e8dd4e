"""What each CUDA kernel computes, in plain torch. MPS runs this, and so does a GPU on a mismatch.

A layer's cache is [2, blocks, block size, KV heads, head_dim]: keys, then values.
Queries, keys, values and attention's result are [tokens, heads, head_dim].
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.arithmetic import ceil_div

_PIECE = 1 << 24  # weights that are unpacked at once


class StateGroup(NamedTuple):
    """Sequences that have equally many tokens in a step, as recurrent layers take them."""

    rows: Tensor  # [sequences, tokens]
    old: Tensor  # [sequences]: the slot of the state that each reads
    new: Tensor  # and of the one that it writes


class Layout(NamedTuple):
    """Where a step's tokens belong. The tensors are int32."""

    positions: Tensor  # [tokens]
    sequences: Tensor  # [tokens]: each one's row of `tables`
    slots: Tensor  # [tokens]: block * block size + place in the block
    tables: Tensor  # [sequences, blocks], in order of position
    runs: Tensor  # [runs, 2]: the first token and the count of a few tokens of one sequence
    run_tokens: int  # no run is longer
    spans: list[tuple[int, int]]  # each sequence's first position and token count, for the host
    # Only for a cache with window blocks: what its windowed layers take for `slots` and `tables`.
    window_slots: Tensor | None = None
    window_tables: Tensor | None = None
    # Only for an encoder, whose tokens see later ones too:
    lengths: Tensor | None = None  # [sequences]
    token_types: Tensor | None = None  # [tokens]
    long_ropes: Tensor | None = None  # [tokens]: 1 where LongRoPE's long frequencies apply
    state_groups: list[StateGroup] | None = None
    rope_positions: Tensor | None = None  # [tokens, 3], if a sequence has pictures on a grid
    # Only for a step with images:
    ends: Tensor | None = None  # [tokens]: each sees the positions before its end, later ones too
    image_rows: Tensor | None = None
    image_vectors: Tensor | None = None  # floats, in place of those tokens' embeddings


class PackedWeight(NamedTuple):
    """A quantized matrix. Each word holds consecutive codes from its low bits up, as in GPTQ.

    weight[output, order[i]] = scales[g, output] * (code[i, output] - zeros[g, output]),
    where g = i // group.
    """

    words: Tensor  # int32 [columns * bits / 32, outputs]; columns are a multiple of 32
    scales: Tensor  # float16 [groups, outputs]
    zeros: Tensor  # uint8 [groups, outputs]
    order: Tensor | None  # [columns], or None if column i is input i
    bits: int  # 4 or 8
    group: int  # 32 times a power of two


def write_kv(cache: Tensor, key: Tensor, value: Tensor, layout: Layout) -> None:
    cache.flatten(1, 2)[:, layout.slots] = torch.stack([key, value])


def attend(
    query: Tensor,
    cache: Tensor,
    layout: Layout,
    scale: float,
    window: int,
    cap: float = 0.0,  # if not 0, a score x becomes cap * tanh(x / cap)
    sinks: Tensor | None = None,  # float32 [heads]: one more score, which has no value
) -> Tensor:
    """Each token attends to itself and the `window - 1` positions before it.

    With the layout's `lengths`, it attends to its whole sequence, and with its `ends` up to those.
    """
    results = []
    first = 0
    parts = torch.split(query, [count for _, count in layout.spans])
    for table, (start, count), queries in zip(layout.tables, layout.spans, parts, strict=True):
        end = start + count
        size = cache.shape[2]
        # Blocks before the window may have gone to another sequence.
        oldest = max(0, start + 1 - window) // size * size
        blocks = table[oldest // size : ceil_div(end, size)]
        keys, values = cache[:, blocks].flatten(1, 2)[:, : end - oldest].transpose(1, 2)
        positions = torch.arange(oldest, end, device=query.device)
        own = positions[start - oldest :]
        ends = own + 1 if layout.ends is None else layout.ends[first : first + count]
        first += count
        is_near = own[:, None] - positions < window
        visible = (positions < ends[:, None]) & is_near if layout.lengths is None else None
        operands = queries.transpose(0, 1), keys, values, visible
        if cap or sinks is not None:
            result = _attend_stepwise(*operands, scale, cap, sinks)
        else:
            result = functional.scaled_dot_product_attention(
                *operands, scale=scale, enable_gqa=True
            )
        results.append(result.transpose(0, 1))
    return torch.cat(results)


def _attend_stepwise(
    queries: Tensor,  # [heads, tokens, head_dim]
    keys: Tensor,  # [KV heads, positions, head_dim]
    values: Tensor,
    visible: Tensor | None,
    scale: float,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    grouped = torch.unflatten(queries, 0, (len(keys), -1))
    scores = (grouped.float() @ keys[:, None].float().mT) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = torch.logaddexp(log_total, sinks.view(len(keys), -1, 1, 1))
    return ((scores - log_total).exp().to(values.dtype) @ values[:, None]).flatten(0, 1)


def multiply(x: Tensor, weight: PackedWeight, bias: Tensor) -> Tensor:
    """[rows, inputs] to [rows, outputs]."""
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    return torch.cat([x @ piece for piece in unpacked_pieces(weight, x.dtype)], 1) + bias


def unpacked_pieces(weight: PackedWeight, dtype: torch.dtype) -> Iterator[Tensor]:
    """[columns, some outputs] at a time."""
    columns = len(weight.words) * 32 // weight.bits
    shifts = torch.arange(0, 32, weight.bits, dtype=torch.int32, device=weight.words.device)
    groups = torch.arange(columns, device=shifts.device) // weight.group
    tensors = weight.words, weight.scales, weight.zeros
    pieces = (torch.split(tensor, max(1, _PIECE // columns), 1) for tensor in tensors)
    for words, scales, zeros in zip(*pieces, strict=True):
        codes = (words[:, None] >> shifts[:, None] & (1 << weight.bits) - 1).flatten(0, 1)
        yield ((codes - zeros[groups]).float() * scales[groups]).to(dtype)
