"""What a step reads on a device, in arrays that last from step to step."""

import numpy as np
import torch
from torch import Tensor

from serve_app.backends.torch.ranks import Ranks
from serve_app.backends.torch.transfer import upload_together
from serve_app.engine.batch import NOT_ADMITTED, Batch, Ints, ranges
from serve_app.engine.cache_spec import BLOCK_SIZE


class StepInputs:
    """A step's numbers and every sequence's block table, at addresses that graphs can hold.

    A sequence keeps its row of the tables while it runs, and its table only grows. So a step
    uploads just the new entries. The last row belongs to no sequence, and is never written.
    """

    def __init__(
        self,
        device: torch.device,
        capacity: int,
        max_sequences: int,
        max_blocks: int,
        has_windows: bool,
        ranks: Ranks,
    ) -> None:
        self.numbers = torch.zeros(capacity, dtype=torch.int32, device=device)
        shape = 1 + has_windows, max_sequences + 1, max_blocks
        tables = torch.zeros(shape, dtype=torch.int32, device=device)
        self.tables = tables[0]
        self.window_tables = tables[1] if has_windows else self.tables
        self._entries = tables.view(-1)
        self._device = device
        self._ranks = ranks
        self._has_windows = has_windows
        self._max_blocks = max_blocks
        # For each row: whose table it holds, and how many of its entries.
        self._admissions = np.full(max_sequences, NOT_ADMITTED, np.int64)
        self._sent = np.zeros(max_sequences, np.int32)

    def table_rows(self, batch: Batch) -> Ints:
        """Each sequence's row in the tables."""
        return batch.table_rows

    def send(self, batch: Batch, numbers: Ints) -> None:
        """Upload `numbers`, which begin with the batch's tokens, and the tables' new entries."""
        rows = batch.table_rows
        needed = (batch.lengths + (BLOCK_SIZE - 1)) // BLOCK_SIZE
        is_same = (self._admissions[rows] == batch.admissions) & (batch.admissions != NOT_ADMITTED)
        places, blocks = self._new_entries(batch, self._sent[rows] * is_same, needed)
        unread = (batch.tokens < 0).nonzero()[0]
        arrays = numbers, places, blocks, unread, ~batch.tokens[unread]
        uploaded, at, entries, targets, sources = upload_together(arrays, self._device)
        self.numbers[: len(numbers)] = uploaded
        if len(places):
            self._entries.index_put_((at,), entries)
        if len(unread):
            self.numbers.index_put_((targets,), self._sampled_tokens(batch.sampled, sources))
        self._admissions[rows] = batch.admissions
        self._sent[rows] = needed

    def _new_entries(self, batch: Batch, sent: Ints, needed: Ints) -> tuple[Ints, Ints]:
        """Their places in the flattened tables, and their blocks."""
        sequences, pages = ranges(sent, np.maximum(needed - sent, 0))
        places = batch.table_rows[sequences] * self._max_blocks + pages
        blocks = batch.block_tables[sequences, pages]
        if self._has_windows:
            places = np.concatenate([places, places + self.tables.numel()])
            blocks = np.concatenate([blocks, batch.window_tables[sequences, pages]])
        return places, blocks

    def _sampled_tokens(self, sampled: Tensor | None, rows: Tensor) -> Tensor:
        if sampled is None:  # on a rank that does not sample
            return self._ranks.broadcast(torch.empty_like(rows))
        # A row whose logits allowed no token is computed in vain, but must stay in the vocabulary.
        tokens = sampled.to(self._device).index_select(0, rows).clamp_(min=0)
        return self._ranks.broadcast(tokens)
