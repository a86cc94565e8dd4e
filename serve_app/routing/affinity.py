"""The ingress's guess at which prefixes a replica has in its KV cache."""

from collections.abc import Sequence
from itertools import takewhile

from cachetools import LRUCache

from serve_app.types import Job

_BLOCK_TOKENS = 16
_BLOCKS_COMPARED = 1024  # of one job
_BLOCKS_REMEMBERED = 16_384  # for one replica


def prefix_marks(job: Job, answer: Sequence[int] = ()) -> list[int]:
    """For each block of tokens, a number that stands for it and for all before it."""
    most = _BLOCK_TOKENS * _BLOCKS_COMPARED
    tokens = (*job.prompt[:most], *job.generated, *answer)[:most]
    marks = [hash((job.tenant, job.adapter))]
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        marks.append(hash((marks[-1], tokens[end - _BLOCK_TOKENS : end])))
    return marks[1:]


class Prefixes:
    def __init__(self) -> None:
        self._marks: LRUCache[int, None] = LRUCache(_BLOCKS_REMEMBERED)

    def add(self, marks: Sequence[int]) -> None:
        for mark in reversed(marks):  # a prefix's end is forgotten before its start
            self._marks[mark] = None

    def blocks_held(self, marks: Sequence[int]) -> int:
        return len(list(takewhile(self._marks.__contains__, marks)))
