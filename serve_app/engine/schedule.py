"""The tokens that one step computes."""

from dataclasses import dataclass

from serve_app.engine.batch import Chunk
from serve_app.engine.sequence import Sequence


@dataclass(frozen=True)
class Schedule:
    """A step's sequences, in the order of their rows.

    Most of them decode: they compute their last token and sample the next. That needs no chunk,
    and so costs the host little.
    """

    decoding: list[Sequence]
    chunks: dict[Sequence, Chunk]

    def __len__(self) -> int:
        return len(self.decoding) + len(self.chunks)

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.decoding, *self.chunks]

    @property
    def num_chunk_tokens(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks.values())

    def part(self, start: int, stop: int) -> "Schedule":
        """That slice of its sequences."""
        chosen = self.sequences[start:stop]
        chunks = {sequence: self.chunks[sequence] for sequence in chosen if sequence in self.chunks}
        return Schedule(self.decoding[start:stop], chunks)
