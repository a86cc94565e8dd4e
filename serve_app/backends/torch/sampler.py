"""The sampler for logits that are on a GPU. It draws as the CPU's does, from the same numbers.

All that a step needs goes up in one copy, and its tokens and scores come back in another.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.arithmetic import ceil_div
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.penalties import TokenCounts
from serve_app.backends.torch.transfer import download, raising_memory_error, upload_together
from serve_app.engine import draws
from serve_app.engine.sampling import (
    NO_TOKEN,
    PendingSamples,
    SampleRows,
    Samples,
    logit_offsets,
    next_draws,
)
from serve_app.engine.sequence import Sequence
from serve_app.kernels import sampling as reference
from serve_app.kernels.sampling import COLUMNS, COUNTS_ROW, KNOWN_TOKEN, MASK_ROW, Settings
from serve_app.types import Job, SamplingParams, Score

Choose = Callable[[Tensor, Settings], Tensor]

_NOTHING = np.zeros(0, np.intp)
_LIKELY_TOKENS = 30


class TorchSampler:
    """The `OverlappingSampler` for contiguous float32 tensors, which stay on their device.

    Its first logits tell it the vocabulary, for which it then checks its kernel.
    """

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._choose: Choose | None = None
        self._counts: TokenCounts | None = None

    def sample(self, logits: Tensor, rows: SampleRows) -> Samples:
        return self.launch(logits, rows).wait()

    @torch.inference_mode()
    @raising_memory_error()
    def launch(self, logits: Tensor, rows: SampleRows) -> PendingSamples:
        self._choose = self._choose or _checked_kernel(self._devices, logits)
        # If this step fails, the counts are in doubt, and so the next begins with new ones.
        counts, self._counts = self._counts or TokenCounts(logits.shape[1], logits.device), None
        pending = _launch(logits, rows, counts, self._choose)
        self._counts = counts
        return pending

    def rehearse(self, logits: Tensor) -> None:
        """Sample in the way that takes the most memory, and then give that back."""
        job = Job([0], SamplingParams(top_p=0.5, repetition_penalty=2))
        sequences = [Sequence(job, 2) for _ in range(len(logits))]
        self.sample(logits, SampleRows(sequences, scored=dict.fromkeys(range(len(logits)), 1)))
        self._counts = None


def _launch(
    logits: Tensor, rows: SampleRows, counts: TokenCounts, choose: Choose
) -> PendingSamples:
    vocabulary = logits.shape[1]
    sequences = rows.sequences
    settings = np.full((len(sequences), COLUMNS), -1, np.float32)
    settings[:, : draws.COLUMNS] = next_draws(sequences)
    penalized = [row for row, sequence in enumerate(sequences) if sequence.has_penalties]
    constrained = [row for row, sequence in enumerate(sequences) if sequence.is_constrained]
    if rows.known:
        settings[list(rows.known), KNOWN_TOKEN] = [max(0, token) for token in rows.known.values()]
        penalized = [row for row in penalized if row not in rows.known]
        constrained = [row for row in constrained if row not in rows.known]
    arrays: dict[str, NDArray[Any]] = {"settings": settings.view(np.int32).ravel()}  # a view
    if penalized:
        changes = counts.changes([sequences[row] for row in penalized])
        settings[penalized, COUNTS_ROW] = changes.rows
        arrays |= {"cleared": changes.cleared_rows, "at": changes.places, "by": changes.amounts}
    masks: list[NDArray[np.int32]] = []
    for row in constrained:
        if grammar := sequences[row].grammar:
            settings[row, MASK_ROW] = len(masks)
            masks.append(grammar.allowed_bits(vocabulary))
    arrays["masks"] = np.concatenate(masks) if masks else _NOTHING
    if constrained:
        arrays["places"], arrays["offsets"] = _offsets(sequences, constrained, vocabulary)
    if rows.scored:
        arrays["scored"] = np.array(list(rows.scored))
    uploaded = dict(zip(arrays, upload_together(list(arrays.values()), logits.device), strict=True))

    if rows.scored:  # before anything changes the logits
        logprobs = logits.index_select(0, uploaded["scored"]).log_softmax(1)
    if penalized:
        counts.apply(uploaded["cleared"], uploaded["at"], uploaded["by"])
    if constrained:
        logits.view(-1).index_add_(0, uploaded["places"], uploaded["offsets"].view(torch.float32))
    on_device = uploaded["settings"].view(torch.float32)
    tokens = choose(logits, Settings(settings, on_device, counts.counts, uploaded["masks"]))
    results = tokens
    if rows.scored:
        own = logprobs.gather(1, tokens[uploaded["scored"], None].clamp(min=0).long())
        best = logprobs.topk(min(vocabulary, max(rows.scored.values())))
        table = torch.cat([own, best.values, best.indices.float()], 1)
        results = torch.cat([tokens.float(), table.flatten()])  # no vocabulary has 2**24 tokens
    return PendingSamples(tokens, partial(_read, download(results), rows))


def _offsets(sequences: list[Sequence], rows: list[int], vocabulary: int) -> tuple[Any, Any]:
    """Places in the flattened logits, and the bits of the float32 that each one gets added."""
    offsets = {
        row * vocabulary + token: amount
        for row in rows
        for token, amount in logit_offsets(sequences[row]).items()
        if token < vocabulary
    }
    amounts = np.array(list(offsets.values()), np.float32)
    return np.array(list(offsets), np.int32), amounts.view(np.int32)


def _read(wait: Callable[[], NDArray[Any]], rows: SampleRows) -> Samples:
    numbers = wait()
    count = len(rows.sequences)
    tokens = numbers[:count].astype(np.int32).tolist()
    for row, token in rows.known.items():
        tokens[row] = token
    scores = {}
    table = numbers[count:].reshape(len(rows.scored), -1).tolist() if rows.scored else []
    for (row, listed), (logprob, *rest) in zip(rows.scored.items(), table, strict=True):
        most = len(rest) // 2
        pairs = zip(map(int, rest[most:]), rest[:most], strict=True)
        ranked = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))
        if tokens[row] != NO_TOKEN:
            scores[row] = Score(logprob, ranked[:listed])
    return Samples(tokens, scores)


def _checked_kernel(devices: Devices, logits: Tensor) -> Choose:
    if devices.has_triton:
        with devices.fast_paths.checking("sampler"):
            from serve_app.kernels.cuda.sampling import choose

            _check(choose, logits.shape[1], logits.device)
            return choose
    return reference.choose


def _check(choose: Choose, vocabulary: int, device: torch.device) -> None:
    """Each of the kernel's branches, with so few likely tokens that rounding decides no draw."""
    on_host = np.array(
        [
            [0.0, 0, 1.0, 0.00, 0.0, 3.0, 2.0, 1.0, -1, 1, 0],
            [0.9, 6, 0.9, 0.00, 0.8, 1.0, 0.0, 0.0, -1, -1, 1],
            [0.7, 0, 0.8, 0.00, 0.7, 1.2, 0.5, 0.0, -1, 0, -1],
            [1.2, 0, 1.0, 0.02, 0.6, 1.0, 0.0, 0.0, -1, -1, -1],
        ],
        np.float32,
    )
    random = np.random.default_rng(0)
    scores = random.standard_normal((len(on_host), vocabulary), np.float32)
    scores[:, :: ceil_div(vocabulary, _LIKELY_TOKENS)] += 20
    arrays = (
        scores,
        on_host.ravel(),
        random.integers(0, 4, (2, vocabulary), np.int32),
        random.integers(-(2**31), 2**31, 2 * ceil_div(vocabulary, 32), np.int32),
    )
    logits, *rest = (torch.from_numpy(array).to(device) for array in arrays)
    settings = Settings(on_host, *rest)
    want = reference.choose(logits.clone(), settings).tolist()
    if (got := choose(logits, settings).tolist()) != want:
        raise ArithmeticError(f"it chose the tokens {got}, and its reference {want}")
