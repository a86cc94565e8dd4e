"""What the engine asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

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

    def forward(self, batch: Sequence[Chunk]) -> NDArray[np.float32]:
        """Cache the batch's keys and values, and return [logits asked for, vocabulary].

        The caller may change the result, which is valid until the next call.
        """
        ...
