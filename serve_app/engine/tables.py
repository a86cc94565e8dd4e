"""Lasting arrays with a row for each running sequence, from which a step's batch is gathered."""

import itertools
from collections import abc
from typing import Any

import numpy as np

from serve_app.engine.batch import (
    NO_ADAPTER,
    NO_STATES,
    NOT_ADMITTED,
    Batch,
    ChunkRows,
    Ints,
    adapter_index,
    second_segment,
)
from serve_app.engine.cache_spec import CacheSpec
from serve_app.engine.schedule import Schedule
from serve_app.engine.sequence import Sequence
from serve_app.engine.states import StatePool

_admissions = itertools.count()  # over all schedulers, since a runner may outlive its own


class SequenceTables:
    """The block tables of running sequences, and what else of them no step changes."""

    def __init__(
        self, spec: CacheSpec, max_batch: int, max_context: int, states: StatePool | None
    ) -> None:
        self._block_size = spec.block_size
        self._states = states
        self._free_rows = list(reversed(range(max_batch)))
        self._blocks = np.zeros((max_batch, spec.blocks_for(max_context)), np.int32)
        self._window_blocks = np.zeros(self._blocks.shape, np.int32) if spec.window else None
        self._window_lengths = [0] * max_batch
        self._ids, self._admissions = np.zeros((2, max_batch), np.int64)
        self._second_segments, self._long_ropes, self._prompt_lengths = np.zeros(
            (3, max_batch), np.int32
        )
        self._no_adapters = np.full(max_batch, NO_ADAPTER, np.int32)
        self._no_states = np.full((max_batch, 2), NO_STATES, np.int32)

    def admit(self, sequence: Sequence) -> None:
        row = sequence.table_row = self._free_rows.pop()
        sequence.admission = next(_admissions)
        self._ids[row] = sequence.id
        self._admissions[row] = sequence.admission
        self._second_segments[row] = second_segment(sequence.job)
        self._long_ropes[row] = sequence.long_rope
        self._prompt_lengths[row] = sequence.num_prompt_tokens
        self._window_lengths[row] = 0
        self.extend(sequence, 0)

    def extend(self, sequence: Sequence, first: int) -> None:
        """Enter its blocks from index `first` on, and its new window blocks."""
        row = sequence.table_row
        self._blocks[row, first : len(sequence.blocks)] = sequence.blocks[first:]
        if self._window_blocks is not None:
            new = slice(self._window_lengths[row], len(sequence.window_blocks))
            self._window_blocks[row, new] = sequence.window_blocks[new]
            self._window_lengths[row] = new.stop

    def remove(self, sequence: Sequence) -> None:
        self._free_rows.append(sequence.table_row)
        sequence.admission = NOT_ADMITTED

    def batch(
        self, schedule: Schedule, adapter_names: abc.Sequence[str], sampled: Any = None
    ) -> Batch:
        """`sampled` has the tokens of the step in flight, if there is one."""
        decoding = schedule.decoding
        sequences = schedule.sequences
        tokens = [
            sequence.tokens[-1]
            if sequence.next_position < len(sequence.tokens)
            else ~sequence.sample_row
            for sequence in decoding
        ]
        positions = [sequence.next_position for sequence in decoding]
        rows = ChunkRows(tokens, positions, schedule.chunks.values())
        width = int(rows.positions.max()) // self._block_size + 1
        at = np.array([sequence.table_row for sequence in sequences])
        blocks = self._blocks[at, :width]
        windows = blocks if self._window_blocks is None else self._window_blocks[at, :width]
        return Batch(
            *rows.arrays,
            block_tables=blocks,
            window_tables=windows,
            table_rows=at.astype(np.int32),
            admissions=self._admissions[at],
            adapters=self._adapters(sequences, adapter_names),
            second_segments=self._second_segments[at],
            long_ropes=self._long_ropes[at],
            state_slots=self._state_slots(sequences),
            pictures=rows.pictures,
            sequence_pictures=[sequence.pictures for sequence in sequences],
            sequence_ids=self._ids[at],
            prompt_lengths=self._prompt_lengths[at],
            media=[sequence.job.media for sequence in sequences],
            sampled=sampled,
        )

    def _adapters(self, sequences: list[Sequence], adapter_names: abc.Sequence[str]) -> Ints:
        """Not kept, since an adapter's index changes when another is unloaded."""
        names = [sequence.job.adapter for sequence in sequences]
        if not any(names):
            return self._no_adapters[: len(names)]
        return np.array([adapter_index(name, adapter_names) for name in names], np.int32)

    def _state_slots(self, sequences: list[Sequence]) -> Ints:
        if not self._states:
            return self._no_states[: len(sequences)]
        return np.array([self._states.slots(sequence) for sequence in sequences], np.int32)
