"""One step's work: as the scheduler plans it, and as a runner takes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.cache_spec import EMPTY_STATE, SPARE_STATE
from serve_app.engine.pictures import Picture, grid_positions
from serve_app.types import Job

Ints = NDArray[np.int32]

NO_ADAPTER = -1
NOT_ADMITTED = -1
NO_STATES = EMPTY_STATE, SPARE_STATE
_NEVER = 2**30


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence. All before them are in the cache already."""

    tokens: Sequence[int]
    start: int  # the first token's position
    blocks: Sequence[int]  # the sequence's KV blocks, in order of position
    num_logits: int  # how many of the last tokens need logits
    job: Job
    sequence_id: int = 0
    long_rope: bool = False  # its sequence has outgrown the cache's `short_context`
    pictures: Sequence[Picture] = ()  # all of its sequence
    state_slots: tuple[int, int] = NO_STATES  # the one to read, and the one to write
    window_blocks: Sequence[int] = ()  # for windowed layers, if they have others than `blocks`


class PictureRows(NamedTuple):
    """The tokens that a batch has of one picture."""

    picture: Picture
    sequence: int  # an index into the batch's arrays
    rows: NDArray[np.intp]
    vectors: NDArray[np.intp]  # which of the picture's belong in those rows


@dataclass(frozen=True)
class Batch:
    """A step's chunks, packed end to end into arrays. Each token is a row."""

    tokens: Ints  # [rows]; ~i stands for `sampled[i]`, which the host has not read yet
    positions: Ints  # [rows]
    row_sequences: Ints  # [rows]: each one's index in the arrays below
    logit_rows: Ints  # the rows that need logits, or that are pooled; ascending
    row_starts: Ints  # [sequences + 1]: each one's first row, and then the number of rows
    block_tables: Ints  # [sequences, blocks]
    window_tables: Ints  # the same, for `CacheSpec.windowed` layers; valid only inside the window
    # A backend that keeps tables from step to step needs only their new entries:
    table_rows: Ints  # [sequences]: a number below `max_batch` that each one keeps while it runs
    admissions: NDArray[np.int64]  # [sequences]: the same while its table only grows; NOT_ADMITTED
    adapters: Ints  # [sequences]: an index into the runner's `adapter_names`, or NO_ADAPTER
    second_segments: Ints  # [sequences]: the position from which the token type is 1
    long_ropes: Ints  # [sequences]: 1 for those with `Chunk.long_rope`, else 0
    state_slots: Ints  # [sequences, 2]
    pictures: Sequence[PictureRows]
    sequence_pictures: Sequence[Sequence[Picture]]  # [sequences]: those of earlier steps too
    # Only a runner that keeps a cache of its own for each sequence reads the rest.
    sequence_ids: NDArray[np.int64]  # [sequences]
    prompt_lengths: Ints  # [sequences]
    media: Sequence[Mapping[str, NDArray[Any]]]  # [sequences]: a processor's arrays for images
    image_vectors: NDArray[np.float32] | None = None  # for `image_rows`; the vision tower adds them
    sampled: Any = None  # the tokens of the step before, on the device that sampled them

    @classmethod
    def pack(cls, chunks: Sequence[Chunk], adapter_names: Sequence[str] = ()) -> Self:
        """A batch with tables of its own. The engine's come from `tables.SequenceTables`."""
        rows = ChunkRows([], [], chunks)
        block_tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
        for table, chunk in zip(block_tables, chunks, strict=True):
            table[: len(chunk.blocks)] = chunk.blocks
        window_tables = block_tables
        if any(chunk.window_blocks for chunk in chunks):
            window_tables = np.zeros_like(block_tables)
            for table, chunk in zip(window_tables, chunks, strict=True):
                table[: len(chunk.window_blocks)] = chunk.window_blocks
        jobs = [chunk.job for chunk in chunks]
        return cls(
            *rows.arrays,
            block_tables=block_tables,
            window_tables=window_tables,
            table_rows=np.arange(len(chunks), dtype=np.int32),
            admissions=np.full(len(chunks), NOT_ADMITTED, np.int64),
            adapters=_ints([adapter_index(job.adapter, adapter_names) for job in jobs]),
            second_segments=_ints([second_segment(job) for job in jobs]),
            long_ropes=_ints([chunk.long_rope for chunk in chunks]),
            state_slots=np.array([chunk.state_slots for chunk in chunks], np.int32),
            pictures=rows.pictures,
            sequence_pictures=[chunk.pictures for chunk in chunks],
            sequence_ids=np.array([chunk.sequence_id for chunk in chunks], np.int64),
            prompt_lengths=_ints([len(job.prompt) for job in jobs]),
            media=[job.media for job in jobs],
        )

    @property
    def row_ranges(self) -> list[range]:
        """Each sequence's rows."""
        return [range(first, end) for first, end in pairwise(self.row_starts.tolist())]

    @property
    def row_adapters(self) -> Ints:
        return self.adapters[self.row_sequences]

    @property
    def token_types(self) -> Ints:
        return (self.positions >= self.second_segments[self.row_sequences]).astype(np.int32)

    @property
    def lengths(self) -> Ints:
        """Each sequence's, with this step's tokens."""
        return self.positions[self.row_starts[1:] - 1] + 1

    @property
    def image_rows(self) -> NDArray[np.intp]:
        return np.concatenate([part.rows for part in self.pictures])

    @property
    def ends(self) -> Ints:
        """Each row sees the positions before its end."""
        ends = self.positions + 1
        for part in self.pictures:
            if part.picture.is_joint:
                ends[part.rows] = part.picture.end
        return ends

    @property
    def rope_positions(self) -> Ints:
        """[rows, 3]; see `grid_positions`."""
        positions = np.repeat(self.positions[:, None], 3, 1)
        for index, pictures in enumerate(self.sequence_pictures):
            if pictures:
                rows = slice(*self.row_starts[index : index + 2])
                positions[rows] = grid_positions(pictures, self.positions[rows])
        return positions

    def rows_by_adapter(self) -> dict[int, NDArray[np.intp]]:
        used = set(self.adapters.tolist()) - {NO_ADAPTER}
        return {adapter: np.flatnonzero(self.row_adapters == adapter) for adapter in used}

    def slots(self, block_size: int, windowed: bool = False) -> Ints:
        """Each row's place in a paged cache: block * block size + place in the block."""
        pages, places = np.divmod(self.positions, block_size)
        tables = self.window_tables if windowed else self.block_tables
        slots: Ints = tables[self.row_sequences, pages] * block_size + places
        return slots

    def runs(self, max_rows: int) -> Ints:
        """[runs, 2]: the first row and the row count of tokens that attend together."""
        runs = [
            (first, min(max_rows, rows.stop - first))
            for rows in self.row_ranges
            for first in rows[::max_rows]
        ]
        return np.array(runs, np.int32)


class ChunkRows:
    """A batch's rows: one for each decoding sequence, and then those of chunks."""

    def __init__(
        self, last_tokens: list[int], positions: list[int], chunks: Iterable[Chunk]
    ) -> None:
        self.pictures: list[PictureRows] = []
        tokens = last_tokens[:]
        starts = positions[:]
        counts = [1] * len(starts)
        logit_rows: list[int] = []
        for chunk in chunks:
            self._add_pictures(chunk, len(starts), len(tokens))
            tokens += chunk.tokens
            starts.append(chunk.start)
            counts.append(len(chunk.tokens))
            logit_rows += range(len(tokens) - chunk.num_logits, len(tokens))
        row_starts = np.arange(len(starts) + 1, dtype=np.int32)
        if len(starts) == len(last_tokens):  # the usual step, in which every sequence has one row
            row_sequences = all_logit_rows = row_starts[:-1]
            self.positions = _ints(starts)
        else:
            all_logit_rows = np.concatenate([row_starts[: len(last_tokens)], _ints(logit_rows)])
            lengths = _ints(counts)
            row_starts[1:] = lengths.cumsum()
            row_sequences, self.positions = ranges(_ints(starts), lengths)
        # The first fields of a `Batch`.
        self.arrays = _ints(tokens), self.positions, row_sequences, all_logit_rows, row_starts

    def _add_pictures(self, chunk: Chunk, sequence: int, first_row: int) -> None:
        for picture in chunk.pictures:
            if picture.end <= chunk.start or picture.start >= chunk.start + len(chunk.tokens):
                continue
            offsets = picture.positions - chunk.start
            inside = np.flatnonzero((offsets >= 0) & (offsets < len(chunk.tokens)))
            self.pictures.append(
                PictureRows(picture, sequence, first_row + offsets[inside], inside)
            )


def adapter_index(name: str | None, adapter_names: Sequence[str]) -> int:
    return adapter_names.index(name) if name else NO_ADAPTER


def second_segment(job: Job) -> int:
    return job.inputs[0].second_segment if job.inputs else _NEVER


def ranges(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Ranges laid end to end: for each of their numbers, which range it is in, and the number."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    shifts = starts + counts - counts.cumsum(dtype=np.int32)
    return owners, np.arange(len(owners), dtype=np.int32) + shifts[owners]


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
