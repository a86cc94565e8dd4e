"""Choosing tokens from logits in plain torch, for devices without Triton and as its reference."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.arithmetic import ceil_div

# The columns of a row's settings. It begins as a row of `engine.draws`; -1 is "none" in the rest.
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM, REPETITION, FREQUENCY, PRESENCE = range(8)
KNOWN_TOKEN, COUNTS_ROW, MASK_ROW = range(8, 11)
COLUMNS = 11
NO_TOKEN = -1


class Settings(NamedTuple):
    """How the token of each row of logits is chosen."""

    on_host: NDArray[np.float32]  # [rows, COLUMNS]
    on_device: Tensor  # the same, flattened
    # [*, vocabulary]: twice how often a token is in the answer, plus 1 if it is in the prompt.
    counts: Tensor
    masks: Tensor  # flattened int32 [*, vocabulary / 32]: a bit for each token that is allowed


def choose(logits: Tensor, settings: Settings) -> Tensor:
    """int32 [rows], with NO_TOKEN where the logits have a NaN or allow nothing. Changes them."""
    on_host = settings.on_host
    columns = settings.on_device.view(-1, COLUMNS).T
    if (on_host[:, COUNTS_ROW] >= 0).any():
        logits = _penalized(logits, columns, settings.counts)
    if (on_host[:, MASK_ROW] >= 0).any():
        logits = _masked(logits, columns[MASK_ROW], settings.masks)
    top, tokens = logits.max(1)
    if on_host[:, TEMPERATURE].any():
        scale = 1 / columns[TEMPERATURE].clamp(min=1e-5)
        weights = ((logits - top[:, None]) * scale[:, None]).exp()  # the largest is 1
        floor = columns[MIN_P]
        if on_host[:, TOP_K].any() or (on_host[:, TOP_P] < 1).any():
            floor = floor.maximum(_floor(weights, columns[TOP_K], columns[TOP_P]))
        drawn = _draw(weights * (weights >= floor[:, None]), columns[UNIFORM])
        tokens = torch.where(columns[TEMPERATURE] > 0, drawn, tokens)
    tokens = tokens.masked_fill(~top.isfinite(), NO_TOKEN)
    return torch.where(columns[KNOWN_TOKEN] >= 0, columns[KNOWN_TOKEN].int(), tokens.int())


def _penalized(logits: Tensor, columns: Tensor, counts: Tensor) -> Tensor:
    rows = columns[COUNTS_ROW]
    seen = counts[rows.clamp(min=0).long()] * (rows[:, None] >= 0)
    repetition, frequency, presence = columns[REPETITION : PRESENCE + 1, :, None]
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    in_answer = seen // 2
    penalties = torch.where(in_answer > 0, frequency * in_answer + presence, 0)
    return torch.where(seen > 0, repeated, logits) - penalties


def _masked(logits: Tensor, rows: Tensor, masks: Tensor) -> Tensor:
    places = torch.arange(32, dtype=torch.int32, device=logits.device)
    words = masks.view(-1, ceil_div(logits.shape[1], 32))
    bits = words[rows.clamp(min=0).long(), :, None] >> places & 1
    forbidden = (bits.flatten(1)[:, : logits.shape[1]] == 0) & (rows[:, None] >= 0)
    return logits.masked_fill(forbidden, -torch.inf)


def _floor(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least weight that top_k, then top_p keep. Equal weights stay together."""
    ranked = weights.sort(1, descending=True).values
    size = weights.shape[1]
    count = top_k.masked_fill(top_k == 0, size).clamp(max=size).long()
    by_count = ranked.gather(1, count[:, None] - 1)
    sums = _running_sums(ranked * (ranked >= by_count))
    last = (sums < top_p[:, None] * sums[:, -1:]).sum(1, keepdim=True).clamp(max=size - 1)
    by_mass = ranked.gather(1, last) * (top_p[:, None] < 1)
    return by_count.maximum(by_mass)[:, 0]


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    sums = _running_sums(weights)
    # A parallel sum can creep up over weights of 0, and those tokens must never be drawn.
    passed = (sums > uniform[:, None] * sums[:, -1:]) & (weights > 0)
    found, drawn = passed.to(torch.uint8).max(1)
    return torch.where(found > 0, drawn, weights.argmax(1))


def _running_sums(weights: Tensor) -> Tensor:
    """Sums over a vocabulary need float64, which MPS lacks."""
    return weights.cumsum(1, dtype=torch.float32 if weights.is_mps else torch.float64)
