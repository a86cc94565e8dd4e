"""How often each sequence with a penalty has each token, kept on the device from step to step."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.arithmetic import ceil_div
from serve_app.engine.sampling import first_repeatable
from serve_app.engine.sequence import Sequence

Numbers = NDArray[np.intp]

_IN_PROMPT = 1  # see `kernels.sampling.Settings`
_IN_ANSWER = 2
_ROWS_AT_ONCE = 32


class CountChanges(NamedTuple):
    """What brings the counts of a step's sequences up to date."""

    rows: Numbers  # each sequence's
    cleared_rows: Numbers
    places: Numbers  # in the flattened counts
    amounts: Numbers


class TokenCounts:
    """A row for each sequence, to which a step usually adds one token.

    Any other sequence is counted from its start, in a row that this step does not need. So nothing
    has to tell it of sequences that end, fork or go back.
    """

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._vocabulary = vocabulary
        self._device = device
        self._zero = torch.zeros((), dtype=torch.int32, device=device)
        self._resize(0)

    def changes(self, sequences: list[Sequence]) -> CountChanges:
        """It takes for granted that they are then uploaded, and given to `apply`."""
        if len(sequences) > len(self.counts):
            self._resize(_ROWS_AT_ONCE * ceil_div(len(sequences), _ROWS_AT_ONCE))
        rows = self._rows_of([sequence.serial for sequence in sequences])
        lengths = np.array([len(sequence.tokens) for sequence in sequences])
        starts = rows * self._vocabulary
        places = starts + np.array([sequence.tokens[-1] for sequence in sequences], np.intp)
        amounts = np.full(len(rows), _IN_ANSWER)
        is_new = self._lengths[rows] + 1 != lengths
        if is_new.any():
            all_places = [places[~is_new]]
            all_amounts = [amounts[~is_new]]
            for index in is_new.nonzero()[0]:
                for tokens, amount in self._history(sequences[index]):
                    all_places.append(starts[index] + tokens)
                    all_amounts.append(np.full(len(tokens), amount))
            places = np.concatenate(all_places)
            amounts = np.concatenate(all_amounts)
        self._lengths[rows] = lengths
        return CountChanges(rows, rows[is_new], places, amounts)

    def apply(self, cleared_rows: Tensor, places: Tensor, amounts: Tensor) -> None:
        if cleared_rows.numel():
            self.counts.index_put_((cleared_rows,), self._zero)
        self.counts.view(-1).index_add_(0, places, amounts)

    def _resize(self, size: int) -> None:
        self.counts = self._zero  # so that the old memory is free first
        self.counts = self._zero.new_empty(size, self._vocabulary)
        self._rows: dict[int, int] = {}  # by the sequence's serial
        self._serials = [-1] * size
        self._lengths = np.full(size, -1)

    def _rows_of(self, serials: list[int]) -> Numbers:
        rows = list(map(self._rows.get, serials))
        if None in rows:
            free = set(range(len(self.counts))).difference(rows)
            for index, serial in enumerate(serials):
                if rows[index] is None:
                    row = rows[index] = free.pop()
                    self._rows.pop(self._serials[row], None)
                    self._rows[serial] = row
                    self._serials[row] = serial
                    self._lengths[row] = -1
        return np.array(rows)

    def _history(self, sequence: Sequence) -> list[tuple[Numbers, int]]:
        tokens = np.array(sequence.tokens)
        prompt = tokens[first_repeatable(sequence) : sequence.num_prompt_tokens]
        answer = tokens[sequence.num_prompt_tokens :]
        # An image's placeholder may have no logit, and a place out of range ruins a CUDA context.
        in_prompt = np.zeros(self._vocabulary, bool)
        in_prompt[prompt[prompt < self._vocabulary]] = True
        return [
            (in_prompt.nonzero()[0], _IN_PROMPT),
            (answer[answer < self._vocabulary], _IN_ANSWER),
        ]
