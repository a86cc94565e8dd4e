"""Which KV blocks are in use, and which hold a prefix that can be used again."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A full block is published under a digest of its tokens and all before them.

    Published blocks are never written again, so sequences can share them. One that nobody holds
    stays published until its memory is needed.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: Counter[int] = Counter()
        self._untouched = 0  # blocks from this one on take no memory yet
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def is_published(self, digest: bytes) -> bool:
        return digest in self._by_digest

    def acquire(self, count: int, prefix: Iterable[bytes] = ()) -> tuple[list[int], int] | None:
        """Take `count` blocks, reusing as much of `prefix` as is published.

        Returns them with the number reused, or None, taking nothing, if there are too few.
        """
        shared = []
        for digest in prefix:
            if digest not in self._by_digest:
                break
            shared.append(self._by_digest[digest])
        if self.held + count - sum(block in self._holders for block in shared) > self.count:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = shared + [self._take() for _ in range(count - len(shared))]
        self._holders.update(blocks)
        return blocks, len(shared)

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[block] = block, digest

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's end is evicted before its start
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._digests:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._untouched < self.count:
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block
