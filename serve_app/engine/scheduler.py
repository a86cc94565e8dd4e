"""Decides which tokens each step computes.

There are no prefill and decode phases: every sequence has tokens that are not computed yet. A
step's token budget goes first to those that lack only one, and what is left goes to prompts.
"""

import itertools
from bisect import insort
from operator import attrgetter
from typing import TypeAlias

from serve_app.engine.blocks import BlockPool
from serve_app.engine.runner import Chunk
from serve_app.engine.sequence import Sequence

Plan: TypeAlias = dict[Sequence, Chunk]

_MAX_SCORED_ROWS = 64  # a row of logits is as long as the vocabulary
_LONG_PROMPT = 256  # tokens that were not in the prefix cache
_ARRIVAL = attrgetter("arrival")


class Scheduler:
    def __init__(self, pool: BlockPool, block_size: int, max_batch: int, share: bool) -> None:
        self.pool, self.block_size, self.max_batch = pool, block_size, max_batch
        self._share, self._arrivals = share, itertools.count()
        self.waiting: list[Sequence] = []  # both are oldest first
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def plan(self, budget: int, allowance: int) -> Plan:
        """Long prompts get only `allowance` of the budget, unless they have the step alone."""
        counts: dict[Sequence, int] = {}
        for sequence in self.running:  # making room removes only from its end
            if self._make_room(sequence) and sequence.pending == 1 and len(counts) < budget:
                counts[sequence] = 1
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        if len(self.running) < self.max_batch:
            for sequence in self.waiting:
                self._look_up_prefix(sequence)
            ready = [s for s in self.waiting if not (prompts and self._follows(s, prompts[0]))]
            prompts = sorted(prompts + ready, key=_ARRIVAL)
        if not counts and all(map(_is_long, prompts)):
            allowance = budget
        counts |= self._divide(prompts, budget - len(counts), allowance)
        return {sequence: _next_chunk(sequence, count) for sequence, count in counts.items()}

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Find room for up to `count` tokens past its last, at nobody's cost. Returns how many."""
        missing = self._blocks_needed(sequence, count) - len(sequence.blocks)
        if missing > 0 and (acquired := self.pool.acquire(missing)):
            sequence.blocks += acquired[0]
        return min(count, len(sequence.blocks) * self.block_size - len(sequence.tokens))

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
        sequence.blocks, sequence.computed, sequence.reusable = [], 0, 0
        sequence.runner_state.clear()

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        insort(self.waiting, sequence, key=_ARRIVAL)

    def _divide(self, prompts: list[Sequence], budget: int, allowance: int) -> dict[Sequence, int]:
        """The oldest prompt gets a quarter, so that none starves, and then each has its turn.

        A prompt is admitted only at its turn, when what it shares with earlier ones is cached.
        """
        counts: dict[Sequence, int] = {}
        while prompts and budget > 0:
            sequence = _next_in_turn(prompts) if counts else prompts[0]
            if not sequence.blocks and not self._admit(sequence):
                prompts = [other for other in prompts if other.blocks]
                continue
            room = min(budget, allowance) if _is_long(sequence) else budget
            if counts:
                prompts.remove(sequence)
            else:
                room = -(-room // 4)
            given = counts.get(sequence, 0)
            most = min(sequence.pending, sequence.unread + _MAX_SCORED_ROWS - sequence.computed)
            if count := min(room, most - given):
                counts[sequence] = given + count
            budget -= count
            allowance -= count * _is_long(sequence)
            if allowance <= 0:
                prompts = [other for other in prompts if not _is_long(other)]
        return counts

    def _look_up_prefix(self, sequence: Sequence) -> None:
        size = self.block_size
        while sequence.reusable + size <= sequence.unread and self.pool.is_published(
            sequence.digest(sequence.reusable // size, size)
        ):
            sequence.reusable += size

    def _follows(self, sequence: Sequence, leader: Sequence) -> bool:
        """Whether an older prompt is about to compute the very block that `sequence` needs next."""
        size, index = self.block_size, sequence.reusable // self.block_size
        return (
            self._share
            and leader.arrival < sequence.arrival
            and leader.computed // size == index
            and (index + 1) * size <= min(sequence.unread, len(leader.tokens))
            and leader.digest(index, size) == sequence.digest(index, size)
        )

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.max_batch:
            return False
        size = self.block_size
        # Blocks for the whole prompt, so that no prefill is begun only to be preempted.
        prefix = (sequence.digest(index, size) for index in range(sequence.unread // size))
        acquired = self.pool.acquire(self._blocks_needed(sequence), prefix)
        if acquired is None:
            return False
        sequence.blocks = acquired[0]
        sequence.computed = sequence.reusable = acquired[1] * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_ARRIVAL)
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Give `sequence` its blocks, preempting the youngest; False if that was itself."""
        while (missing := self._blocks_needed(sequence) - len(sequence.blocks)) > 0:
            if acquired := self.pool.acquire(missing):
                sequence.blocks += acquired[0]
                continue
            youngest = self.running[-1]
            self.preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def _blocks_needed(self, sequence: Sequence, more: int = 0) -> int:
        return -(-(len(sequence.tokens) + more) // self.block_size)


def _is_long(sequence: Sequence) -> bool:
    return len(sequence.tokens) - sequence.reusable > _LONG_PROMPT


def _next_in_turn(prompts: list[Sequence]) -> Sequence:
    """The oldest, except that a prompt overtakes one with twice as much left."""
    chosen = prompts[0]
    for sequence in prompts:
        if 2 * sequence.pending <= chosen.pending:
            chosen = sequence
    return chosen


def _next_chunk(sequence: Sequence, count: int) -> Chunk:
    start, end = sequence.computed, sequence.computed + count
    tokens, logits = sequence.tokens[start:end], max(0, end - sequence.unread)
    return Chunk(tokens, start, sequence.blocks, logits, sequence.job, sequence.runner_state)
