"""Decides which tokens each step computes.

There are no prefill and decode phases: every sequence has tokens that are not computed yet, and
a step's token budget goes to them, oldest sequence first.
"""

from collections import deque

from serve_app.engine.blocks import BlockPool
from serve_app.engine.runner import Chunk
from serve_app.engine.sequence import Sequence

_MAX_SCORED_ROWS = 64  # a row of logits is as long as the vocabulary


class Scheduler:
    def __init__(self, pool: BlockPool, block_size: int, max_batch: int, share: bool) -> None:
        self.pool, self.block_size, self.max_batch = pool, block_size, max_batch
        self._share = share
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def plan(self, budget: int) -> dict[Sequence, Chunk]:
        plan: dict[Sequence, Chunk] = {}
        while budget > 0 and (len(plan) < len(self.running) or self._admit()):
            sequence = self.running[len(plan)]
            if not self._make_room(sequence):
                break
            plan[sequence] = chunk = _next_chunk(sequence, budget)
            budget -= len(chunk.tokens)
        return plan

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more tokens are in the cache, and publish the blocks they filled."""
        first = sequence.computed // self.block_size
        sequence.computed += count
        for index in range(first, sequence.computed // self.block_size if self._share else 0):
            self.pool.publish(sequence.blocks[index], sequence.digest(index, self.block_size))

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        sequence.runner_state.clear()

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_batch:
            return False
        sequence, size = self.waiting[0], self.block_size
        # Blocks for the whole prompt, so that no prefill is begun only to be preempted.
        prefix = (sequence.digest(index, size) for index in range(sequence.unread // size))
        acquired = self.pool.acquire(self._blocks_needed(sequence), prefix)
        if acquired is None:
            return False
        sequence.blocks, sequence.computed = acquired[0], acquired[1] * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Give `sequence` its blocks, preempting the youngest; False if that was itself."""
        while missing := self._blocks_needed(sequence) - len(sequence.blocks):
            if acquired := self.pool.acquire(missing):
                sequence.blocks += acquired[0]
                continue
            youngest = self.running[-1]
            self.preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def _blocks_needed(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)


def _next_chunk(sequence: Sequence, budget: int) -> Chunk:
    start = sequence.computed
    end = min(len(sequence.tokens), start + budget, sequence.unread + _MAX_SCORED_ROWS)
    tokens, logits = sequence.tokens[start:end], max(0, end - sequence.unread)
    return Chunk(tokens, start, sequence.blocks, logits, sequence.job, sequence.runner_state)
