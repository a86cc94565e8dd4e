"""The sampler for logits that are on a GPU. It draws as the CPU's does, from the same numbers.

A step's tokens and scores come back in one copy, which is the only time that the host waits.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.sampler import Change, Reading, adjustments, draw_settings
from serve_app.engine.sequence import Sequence
from serve_app.engine.transfer import raising_memory_error, upload
from serve_app.types import Score

_NO_TOKEN = -1


class DeviceSampler:
    @torch.inference_mode()
    @raising_memory_error()
    def read(self, logits: Tensor, readings: list[Reading]) -> None:
        device = logits.device
        scored = [reading for reading in readings if reading.alternatives is not None]
        due = [reading for reading in readings if reading.token is None]
        if scored:  # before the penalties change the logits
            scored_rows = upload([reading.row for reading in scored], np.int64, device)
            logprobs = logits[scored_rows].log_softmax(1)
        known = [_NO_TOKEN if reading.token is None else reading.token for reading in readings]
        tokens = upload(known, np.int64, device)
        if len(due) == len(logits):
            tokens = _choose(logits, [reading.sequence for reading in due])
        elif due:
            rows = upload([reading.row for reading in due], np.int64, device)
            tokens[rows] = _choose(logits[rows], [reading.sequence for reading in due])
        results = [tokens.float()]  # exact, as no vocabulary has 2**24 tokens
        if scored:
            most = min(logits.shape[1], max(reading.alternatives or 0 for reading in scored))
            own = logprobs.gather(1, tokens[scored_rows, None].clamp(min=0))
            best = logprobs.topk(most)
            results.append(torch.cat([own, best.values, best.indices.float()], 1).flatten())
        numbers = torch.cat(results).cpu().numpy()
        for reading in due:
            token = int(numbers[reading.row])
            reading.token = None if token == _NO_TOKEN else token
        if scored:
            table = numbers[len(readings) :].reshape(len(scored), -1).tolist()
            for reading, (logprob, *rest) in zip(scored, table, strict=True):
                pairs = zip(map(int, rest[most:]), rest[:most], strict=True)
                ranked = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))
                reading.score = Score(logprob, ranked[: reading.alternatives])


def _choose(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    _penalize(logits, sequences)
    top, tokens = logits.max(1)
    settings = np.array([draw_settings(sequence) for sequence in sequences])
    if settings[:, 0].any():
        # Sums over a vocabulary need float64, which MPS lacks.
        precise = np.float32 if logits.device.type == "mps" else np.float64
        temperature, top_k, top_p, min_p, draw = upload(settings.T, precise, logits.device)
        scale = (1 / temperature.clamp(min=1e-5)).float()
        weights = ((logits - top[:, None]) * scale[:, None]).exp()  # the largest is 1
        floor = min_p.float()
        if settings[:, 1].any() or (settings[:, 2] < 1).any():
            floor = floor.maximum(_floor(weights, top_k, top_p))
        weights = weights * (weights >= floor[:, None])
        sums = weights.cumsum(1, dtype=draw.dtype)
        # A parallel sum can creep up over weights of 0, and those tokens must never be drawn.
        passed = (sums > draw[:, None] * sums[:, -1:]) & (weights > 0)
        found, drawn = passed.to(torch.uint8).max(1)
        tokens = torch.where((temperature > 0) & (found > 0), drawn, tokens)
    return tokens.masked_fill(~top.isfinite(), _NO_TOKEN)


def _floor(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least weight that top_k, then top_p keep. Equal weights stay together."""
    ranked, size = weights.sort(1, descending=True).values, weights.shape[1]
    count = top_k.masked_fill(top_k == 0, size).clamp(max=size).long()
    by_count = ranked.gather(1, count[:, None] - 1)
    sums = (ranked * (ranked >= by_count)).cumsum(1, dtype=top_p.dtype)
    last = (sums < top_p[:, None] * sums[:, -1:]).sum(1, keepdim=True).clamp(max=size - 1)
    by_mass = ranked.gather(1, last) * (top_p[:, None] < 1)
    return by_count.maximum(by_mass)[:, 0]


def _penalize(logits: Tensor, sequences: list[Sequence]) -> None:
    """One operation for each kind of change, whatever the number of sequences."""
    device, vocabulary, flat = logits.device, logits.shape[1], logits.view(-1)
    changes: dict[Change, list[tuple[Any, Any]]] = defaultdict(list)
    masks = {}
    for row, sequence in enumerate(sequences):
        for change, tokens, amounts in adjustments(sequence):
            places = row * vocabulary + np.asarray(tokens, np.int64)
            changes[change].append((places, np.broadcast_to(amounts, len(places))))
        if sequence.grammar:
            masks[row] = ~sequence.grammar.allowed(vocabulary)
    for change in sorted(changes):
        all_places, all_amounts = map(np.concatenate, zip(*changes[change], strict=True))
        at, amount = upload(all_places, np.int64, device), upload(all_amounts, np.float32, device)
        old = flat[at]
        if change == Change.REPETITION:
            flat[at] = torch.where(old > 0, old / amount, old * amount)
        else:
            flat[at] = old + amount
    if masks:
        rows = upload(list(masks), np.int64, device)
        forbidden = upload(list(masks.values()), bool, device)
        logits[rows] = logits[rows].masked_fill(forbidden, -torch.inf)
