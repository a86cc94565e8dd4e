"""The KV blocks of layers with a sliding window, which a sequence gives back as it moves on."""

from serve_app.engine.block_pool import BlockPool
from serve_app.engine.cache_spec import CacheSpec
from serve_app.engine.sequence import Sequence

# In a table, in place of a block that was given back. No kernel reads what it holds.
GIVEN_BACK = 0


class WindowPool:
    """The allocator of windowed layers' blocks, and the prefix cache's part for them.

    A sequence holds those from its window's start to the end of its next chunk. A prefix can be
    reused only while the blocks of its last window are still published.
    """

    def __init__(self, spec: CacheSpec, max_step_tokens: int) -> None:
        self.pool = BlockPool(spec.window_blocks)
        self._spec = spec
        self._longest_chunk = spec.longest_chunk(max_step_tokens)
        self._publishes = spec.can_reuse_prefix

    def reusable(self, prefix: list[bytes]) -> list[bytes]:
        """Of the digests of a prefix's blocks, the most from which a sequence can go on."""
        best = 0
        published_since = 0
        for index, digest in enumerate(prefix):
            if not self.pool.is_published(digest):
                published_since = index + 1
            elif published_since <= self._first_block((index + 1) * self._spec.block_size):
                best = index + 1
        return prefix[:best]

    def admit(self, sequence: Sequence, reused: list[bytes]) -> bool:
        """Give it the blocks for its first chunk, if that many are free."""
        start = len(reused) * self._spec.block_size
        first = self._first_block(start)
        count = self._end_block(start, len(sequence.tokens)) - first
        allocation = self.pool.acquire(count, reused[first:])
        if allocation:
            sequence.window_blocks = [GIVEN_BACK] * first + allocation.blocks
        return allocation is not None

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Give it the blocks for its next chunk of `length` tokens, if that many are free."""
        end = self._end_block(sequence.next_position, length)
        missing = end - len(sequence.window_blocks)
        if missing <= 0:
            return True
        allocation = self.pool.acquire(missing)
        if allocation:
            sequence.window_blocks += allocation.blocks
        return allocation is not None

    def advance(self, sequence: Sequence, count: int) -> None:
        """Publish what its last `count` computed tokens filled, and give back what they left."""
        size = self._spec.block_size
        blocks = sequence.window_blocks
        now = sequence.num_computed_tokens
        before = now - count
        if self._publishes:
            for index in range(before // size, now // size):
                self.pool.publish(blocks[index], sequence.digest(index, size))
        # One at a time, so that the oldest is the first to be evicted.
        for index in range(self._first_block(before), self._first_block(now)):
            self.pool.release([blocks[index]])
            blocks[index] = GIVEN_BACK

    def remove(self, sequence: Sequence) -> None:
        first = self._first_block(sequence.num_computed_tokens)
        self.pool.release(sequence.window_blocks[first:])
        sequence.window_blocks = []

    def _first_block(self, position: int) -> int:
        """The oldest that the token at `position` sees."""
        return max(0, position + 1 - self._spec.window) // self._spec.block_size

    def _end_block(self, start: int, length: int) -> int:
        return self._spec.blocks_for(min(length, start + self._longest_chunk))
