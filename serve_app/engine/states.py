"""The states of recurrent layers, which stand for all of a sequence's tokens so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from serve_app.engine.block_pool import BlockPool
from serve_app.engine.cache_spec import EMPTY_STATE, CacheSpec
from serve_app.engine.sequence import Sequence

_TURN_OPENING = 8  # a chat's next prompt may differ from this one in so many of its last tokens


@dataclass
class _Held:
    """One running sequence's slots."""

    current: int
    save_points: list[int]  # the lengths in its prompt at which its state is saved
    # What its next step writes; and after that, what a step that runs ahead of that one does.
    upcoming: list[int] = field(default_factory=list)
    saved_answer: bytes | None = None


class StatePool:
    """The allocator of state slots, and the prefix cache's part for them.

    A step reads one slot and writes another, so a state is saved by publishing its slot. A prefix
    can be reused only up to a saved state. States are large, so few are saved: where a prompt
    leaves the cached blocks, near its end, and at the last full block of its answer.
    """

    def __init__(self, spec: CacheSpec) -> None:
        self.max_sequences = spec.state_slots // 2  # so that there is always a slot to write
        self.max_sequences_ahead = spec.state_slots // 3  # and one for a second step in flight
        self._pool = BlockPool(spec.state_slots)
        self._block_size = spec.block_size
        self._held: dict[Sequence, _Held] = {}

    def reusable(self, prefix: list[bytes]) -> list[bytes]:
        """Of the digests of a prefix's blocks, those up to the last that has a state."""
        saved = (index for index, digest in enumerate(prefix) if self._pool.is_published(digest))
        return prefix[: max(saved, default=-1) + 1]

    def admit(self, sequence: Sequence, reused: list[bytes], cached_blocks: int) -> None:
        size = self._block_size
        last_block = (sequence.num_prompt_tokens - _TURN_OPENING) // size
        current = self._acquire(reused[-1:]) if reused else EMPTY_STATE
        self._held[sequence] = _Held(current, [cached_blocks * size, last_block * size])

    def longest_chunk(self, sequence: Sequence) -> int:
        """A state can be saved only where a chunk ends."""
        done = sequence.next_position
        ahead = (point for point in self._held[sequence].save_points if point > done)
        return min(ahead, default=len(sequence.tokens)) - done

    def slots(self, sequence: Sequence) -> tuple[int, int]:
        """The one that its next step reads, and the one that it writes."""
        held = self._held[sequence]
        if len(held.upcoming) <= sequence.is_in_flight:
            held.upcoming.append(self._acquire())
        if sequence.is_in_flight:
            return held.upcoming[0], held.upcoming[1]
        return held.current, held.upcoming[0]

    def rewind(self, sequence: Sequence) -> None:
        """Give back the slot of a step that ran ahead, and will not be collected."""
        upcoming = self._held[sequence].upcoming
        self._pool.release(upcoming[1:])
        del upcoming[1:]

    def advance(self, sequence: Sequence) -> None:
        held = self._held[sequence]
        self._release(held.current)
        held.current = held.upcoming.pop(0)
        length = sequence.num_computed_tokens
        blocks, rest = divmod(length, self._block_size)
        is_in_answer = length > sequence.num_prompt_tokens
        if rest or not (is_in_answer or length in held.save_points):
            return
        digest = sequence.digest(blocks - 1, self._block_size)
        self._pool.publish(held.current, digest)
        if is_in_answer:
            if held.saved_answer:
                self._pool.withdraw(held.saved_answer)
            held.saved_answer = digest

    def remove(self, sequence: Sequence) -> None:
        if held := self._held.pop(sequence, None):
            self._release(held.current)
            self._pool.release(held.upcoming)

    def _acquire(self, saved: Iterable[bytes] = ()) -> int:
        allocation = self._pool.acquire(1, saved)
        assert allocation  # see `max_sequences`
        return allocation.blocks[0]

    def _release(self, slot: int) -> None:
        if slot != EMPTY_STATE:
            self._pool.release([slot])
