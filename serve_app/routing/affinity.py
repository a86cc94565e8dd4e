"""The ingress's guess at which prefixes a replica has in its KV cache."""

from collections.abc import Sequence

from cachetools import LRUCache

from serve_app.types import Job

_BLOCK_TOKENS = 16
_BLOCKS_COMPARED = 1024  # of one job
_BLOCKS_REMEMBERED = 16_384  # for one replica


def prefix_hashes(job: Job, answer: Sequence[int] = ()) -> list[int]:
    """For each full block of tokens, a hash of it and of all before it."""
    limit = _BLOCK_TOKENS * _BLOCKS_COMPARED
    tokens = (*job.prompt[:limit], *job.generated, *answer)[:limit]
    hashes = []
    prefix_hash = hash((job.tenant, job.adapter))
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        prefix_hash = hash((prefix_hash, tokens[end - _BLOCK_TOKENS : end]))
        hashes.append(prefix_hash)
    return hashes


class PrefixIndex:
    """The hashes of the prefixes that one replica has seen most recently."""

    def __init__(self) -> None:
        self._hashes: LRUCache[int, None] = LRUCache(_BLOCKS_REMEMBERED)

    def add(self, hashes: Sequence[int]) -> None:
        for prefix_hash in reversed(hashes):  # a prefix's end is forgotten before its start
            self._hashes[prefix_hash] = None

    def cached_blocks(self, hashes: Sequence[int]) -> int:
        """How many blocks, from the first on, the replica probably has."""
        for count, prefix_hash in enumerate(hashes):
            if prefix_hash not in self._hashes:
                return count
        return len(hashes)
