"""Which KV blocks are in use, and which hold a prefix that can be used again."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Allocation(NamedTuple):
    """Blocks that were acquired together. The reused ones come first."""

    blocks: list[int]
    num_reused: int


class BlockPool:
    """The allocator of KV blocks, and the prefix cache.

    A full block is published under a digest of its tokens and all before them. Published blocks
    are never written again, so sequences can share them. One that nobody holds stays published
    until its memory is needed.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._ref_counts: dict[int, int] = {}
        self._first_untouched = 0  # blocks from this one on take no memory yet
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._ref_counts)

    def is_published(self, digest: bytes) -> bool:
        return digest in self._by_digest

    def acquire(self, count: int, prefix: Iterable[bytes] = ()) -> Allocation | None:
        """Take `count` blocks, reusing as much of `prefix` as is published; or none, if too few."""
        reused = []
        for digest in prefix:
            if digest not in self._by_digest:
                break
            reused.append(self._by_digest[digest])
        already_held = sum(block in self._ref_counts for block in reused)
        if self.held + count - already_held > self.count:
            return None
        for block in reused:
            self._evictable.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return Allocation(reused + self._take_new(count - len(reused)), len(reused))

    def acquire_new(self, count: int) -> list[int]:
        """Take `count` blocks that hold nothing; or none, if too few."""
        return self._take_new(count) if len(self._ref_counts) + count <= self.count else []

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests[block] = digest

    def withdraw(self, digest: bytes) -> None:
        """Undo `publish`, so that the block is the first to be used again."""
        block = self._by_digest.pop(digest, None)
        if block is None:
            return
        del self._digests[block]
        if block in self._evictable:
            del self._evictable[block]
            self._free.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's end is evicted before its start
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._digests:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def _take_new(self, count: int) -> list[int]:
        blocks = []
        for _ in range(count):
            block = self._take()
            self._ref_counts[block] = 1
            blocks.append(block)
        return blocks

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._first_untouched < self.count:
            self._first_untouched += 1
            return self._first_untouched - 1
        block, _ = self._evictable.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block
