"""The sampler for logits that are on a GPU. It draws as the CPU's does, from the same numbers.

A step's tokens and scores come back in one copy, which is the only time that the host waits.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serve_app.backends.torch.transfer import raising_memory_error, upload
from serve_app.engine.sampling import Adjustment, SampleRow, adjustments, next_draw
from serve_app.engine.sequence import Sequence
from serve_app.types import Score

_NO_TOKEN = -1


class TorchSampler:
    """The `Sampler` for tensors, which stay on their device."""

    @torch.inference_mode()
    @raising_memory_error()
    def sample(self, logits: Tensor, rows: list[SampleRow]) -> None:
        device = logits.device
        scored = [row for row in rows if row.top_logprobs is not None]
        unknown = [row for row in rows if row.token is None]
        if scored:  # before the penalties change the logits
            scored_indices = upload([row.index for row in scored], np.int64, device)
            logprobs = logits[scored_indices].log_softmax(1)
        known = [_NO_TOKEN if row.token is None else row.token for row in rows]
        tokens = upload(known, np.int64, device)
        if len(unknown) == len(logits):
            tokens = _choose(logits, [row.sequence for row in unknown])
        elif unknown:
            indices = upload([row.index for row in unknown], np.int64, device)
            tokens[indices] = _choose(logits[indices], [row.sequence for row in unknown])
        results = [tokens.float()]  # exact, as no vocabulary has 2**24 tokens
        if scored:
            most = min(logits.shape[1], max(row.top_logprobs or 0 for row in scored))
            own = logprobs.gather(1, tokens[scored_indices, None].clamp(min=0))
            best = logprobs.topk(most)
            results.append(torch.cat([own, best.values, best.indices.float()], 1).flatten())
        numbers = torch.cat(results).cpu().numpy()
        for row in unknown:
            token = int(numbers[row.index])
            row.token = None if token == _NO_TOKEN else token
        if scored:
            table = numbers[len(rows) :].reshape(len(scored), -1).tolist()
            for row, (logprob, *rest) in zip(scored, table, strict=True):
                pairs = zip(map(int, rest[most:]), rest[:most], strict=True)
                ranked = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))
                row.score = Score(logprob, ranked[: row.top_logprobs])


def _choose(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    _penalize(logits, sequences)
    top, tokens = logits.max(1)
    draws = [next_draw(sequence) for sequence in sequences]
    if any(draw.temperature for draw in draws):
        # Sums over a vocabulary need float64, which MPS lacks.
        precise = np.float32 if logits.device.type == "mps" else np.float64
        settings = upload(np.transpose(draws), precise, logits.device)
        temperature, top_k, top_p, min_p, uniform = settings
        scale = (1 / temperature.clamp(min=1e-5)).float()
        weights = ((logits - top[:, None]) * scale[:, None]).exp()  # the largest is 1
        floor = min_p.float()
        if any(draw.top_k or draw.top_p < 1 for draw in draws):
            floor = floor.maximum(_floor(weights, top_k, top_p))
        weights = weights * (weights >= floor[:, None])
        sums = weights.cumsum(1, dtype=uniform.dtype)
        # A parallel sum can creep up over weights of 0, and those tokens must never be drawn.
        passed = (sums > uniform[:, None] * sums[:, -1:]) & (weights > 0)
        found, drawn = passed.to(torch.uint8).max(1)
        tokens = torch.where((temperature > 0) & (found > 0), drawn, tokens)
    return tokens.masked_fill(~top.isfinite(), _NO_TOKEN)


def _floor(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least weight that top_k, then top_p keep. Equal weights stay together."""
    ranked = weights.sort(1, descending=True).values
    size = weights.shape[1]
    count = top_k.masked_fill(top_k == 0, size).clamp(max=size).long()
    by_count = ranked.gather(1, count[:, None] - 1)
    sums = (ranked * (ranked >= by_count)).cumsum(1, dtype=top_p.dtype)
    last = (sums < top_p[:, None] * sums[:, -1:]).sum(1, keepdim=True).clamp(max=size - 1)
    by_mass = ranked.gather(1, last) * (top_p[:, None] < 1)
    return by_count.maximum(by_mass)[:, 0]


def _penalize(logits: Tensor, sequences: list[Sequence]) -> None:
    """One operation for each kind of adjustment, whatever the number of sequences."""
    device = logits.device
    vocabulary = logits.shape[1]
    flat = logits.view(-1)
    by_kind: dict[Adjustment, list[tuple[Any, Any]]] = defaultdict(list)
    masks = {}
    for row, sequence in enumerate(sequences):
        for kind, tokens, amounts in adjustments(sequence):
            places = row * vocabulary + np.asarray(tokens, np.int64)
            by_kind[kind].append((places, np.broadcast_to(amounts, len(places))))
        if sequence.grammar:
            masks[row] = ~sequence.grammar.allowed(vocabulary)
    for kind in sorted(by_kind):
        all_places, all_amounts = map(np.concatenate, zip(*by_kind[kind], strict=True))
        at = upload(all_places, np.int64, device)
        amount = upload(all_amounts, np.float32, device)
        old = flat[at]
        if kind == Adjustment.REPETITION:
            flat[at] = torch.where(old > 0, old / amount, old * amount)
        else:
            flat[at] = old + amount
    if masks:
        rows = upload(list(masks), np.int64, device)
        forbidden = upload(list(masks.values()), bool, device)
        logits[rows] = logits[rows].masked_fill(forbidden, -torch.inf)
