"""What the engine asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from serve_app.types import Job


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence. All before them are in the cache already."""

    tokens: Sequence[int]
    start: int  # the first token's position
    blocks: Sequence[int]  # the sequence's KV blocks, in order of position
    logits: int  # how many of the last tokens need logits
    job: Job
    state: dict[str, Any]  # the runner's own; emptied when the sequence loses its blocks


class Runner(Protocol):
    name: str
    device: str
    block_size: int  # positions in a KV block
    block_count: int
    max_context: int
    max_step_tokens: int
    shares_blocks: bool  # False if blocks only count memory, and so hold no prefix to reuse

    def forward(self, batch: Sequence[Chunk]) -> Any:
        """Cache the batch's keys and values, and return [logits asked for, vocabulary].

        That is float32: a NumPy array on a CPU, and otherwise a tensor on the device. The caller
        may change it, and it is valid until the next call. After a MemoryError, the engine tries
        again with less.
        """
        ...
