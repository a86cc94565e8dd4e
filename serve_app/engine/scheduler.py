"""Decides which tokens each step computes.

There are no prefill and decode phases: every sequence has tokens that are not computed yet. A
step's token budget goes first to those that lack only one, and what is left goes to prompts.

A step may be scheduled while the one before is in flight. A sequence then goes on from its
`next_position`, but its blocks are published only by `advance`, once a step's results are known.
"""

import itertools
from bisect import insort
from operator import attrgetter

from serve_app.arithmetic import ceil_div
from serve_app.engine.batch import NO_STATES, Chunk
from serve_app.engine.block_pool import BlockPool
from serve_app.engine.runner import Runner
from serve_app.engine.schedule import Schedule
from serve_app.engine.sequence import Sequence
from serve_app.engine.shares import next_claim, of_least_served
from serve_app.engine.states import StatePool
from serve_app.engine.tables import SequenceTables
from serve_app.engine.windows import WindowPool

_MAX_SCORED_ROWS = 64  # a row of logits is as long as the vocabulary
_LONG_PROMPT = 256  # tokens that were not in the prefix cache
_BY_ARRIVAL = attrgetter("id")


class Scheduler:
    """The waiting and running sequences of one runner, and the KV blocks that they hold."""

    def __init__(self, runner: Runner, max_batch: int) -> None:
        spec = runner.cache_spec
        self.pool = BlockPool(runner.block_count)
        self.block_size = spec.block_size
        self.states = StatePool(spec) if spec.state_layers else None
        self.windows = WindowPool(spec, runner.max_step_tokens) if spec.window else None
        self.max_batch = min(max_batch, self.states.max_sequences) if self.states else max_batch
        self.max_context = min(runner.max_context, runner.block_count * self.block_size)
        self.tables = SequenceTables(spec, self.max_batch, self.max_context, self.states)
        self.waiting: list[Sequence] = []  # both are oldest first
        self.running: list[Sequence] = []
        self._runner = runner
        self._reuses_prefixes = spec.can_reuse_prefix
        self._short_context = spec.short_context
        self._ids = itertools.count()

    @property
    def can_run_ahead(self) -> bool:
        """Whether two steps may be in flight: there is room, and both can be computed again."""
        if not self.states:
            return self._runner.cache_spec.can_retry_step
        sequences = min(self.max_batch, len(self.running) + len(self.waiting))
        return sequences <= self.states.max_sequences_ahead

    def add(self, sequence: Sequence) -> None:
        """Raises RequestError if its images do not fit its prompt."""
        images = self._runner.cache_spec.images
        if images and sequence.job.media:
            sequence.pictures = images.pictures(sequence.job)
        sequence.id = next(self._ids)
        self.waiting.append(sequence)

    def schedule(self, budget: int, long_prompt_budget: int) -> Schedule:
        """Long prompts get only their part of the token budget, unless they are alone."""
        if not self._runner.cache_spec.causal:
            return self._schedule_whole(budget)
        if self._short_context:
            self._restart_outgrown(self._short_context)
        if self.waiting:
            self._share_fairly()
        decoding, begun = self._ready_to_go_on()
        del decoding[budget:]
        prompts = self._ready_prompts(begun)
        if not decoding and all(map(_is_long, prompts)):
            long_prompt_budget = budget
        counts = self._divide(prompts, budget - len(decoding), long_prompt_budget)
        chunks = {sequence: self.next_chunk(sequence, count) for sequence, count in counts.items()}
        return Schedule(decoding, chunks)

    def chunks(self, schedule: Schedule) -> dict[Sequence, Chunk]:
        """A chunk for each sequence, decoding ones too. No step may be in flight."""
        decoding = {sequence: self.next_chunk(sequence, 1) for sequence in schedule.decoding}
        return decoding | schedule.chunks

    def next_chunk(self, sequence: Sequence, count: int) -> Chunk:
        start = sequence.next_position
        end = start + count
        return Chunk(
            tokens=sequence.tokens[start:end],
            start=start,
            blocks=sequence.blocks,
            num_logits=max(0, end - max(start, sequence.next_logits_position)),
            job=sequence.job,
            sequence_id=sequence.id,
            long_rope=sequence.long_rope,
            pictures=sequence.pictures,
            state_slots=self.states.slots(sequence) if self.states else NO_STATES,
            window_blocks=sequence.window_blocks,
        )

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Find room for up to `count` tokens past its last, at nobody's cost. Returns how many."""
        if self._short_context and not sequence.long_rope:
            count = min(count, self._short_context - len(sequence.tokens))
        self._grow(sequence, len(sequence.tokens) + count)
        blocks = len(sequence.blocks)
        if self.windows:
            blocks = min(blocks, len(sequence.window_blocks))
        return min(count, blocks * self.block_size - len(sequence.tokens))

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more tokens are in the cache, and publish the blocks they filled."""
        size = self.block_size
        before = sequence.num_computed_tokens
        now = sequence.num_computed_tokens = before + count
        if now > sequence.next_position:
            sequence.next_position = now
        if now % size < count and self._reuses_prefixes:
            for index in range(before // size, now // size):
                self.pool.publish(sequence.blocks[index], sequence.digest(index, size))
        if self.states:
            self.states.advance(sequence)
        if self.windows:
            self.windows.advance(sequence, count)

    def rewind(self) -> None:
        """Go back to what is computed, since the steps in flight will not be collected."""
        for sequence in self.running:
            sequence.next_position = sequence.num_computed_tokens
            if self.states:
                self.states.rewind(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self.states:
            self.states.remove(sequence)
        if self.windows:
            self.windows.remove(sequence)
        if sequence in self.running:
            self.running.remove(sequence)
            self.tables.remove(sequence)
            self._runner.release(sequence.id)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed_tokens = 0
        sequence.next_position = 0
        sequence.num_prefix_tokens = 0

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        insort(self.waiting, sequence, key=_BY_ARRIVAL)

    def _restart_outgrown(self, short_context: int) -> None:
        """A sequence that has become long is computed again, as transformers does it."""
        for sequence in self.running + self.waiting:
            if len(sequence.tokens) > short_context and not sequence.long_rope:
                self.preempt(sequence)
                sequence.switch_to_long_rope()

    def _share_fairly(self) -> None:
        """The newest sequences of the tenant with the most give way to a tenant that has fewer."""
        free_slots = self.max_batch - len(self.running)
        free_blocks = self.pool.count - self.pool.held
        claim = next_claim(self.waiting, self.running, free_slots, free_blocks, self.block_size)
        if claim and not self._admit(claim.sequence):
            for victim in claim.victims:
                self.preempt(victim)
            self._admit(claim.sequence)  # now, since the victims are older and would come first

    def _schedule_whole(self, budget: int) -> Schedule:
        """The oldest prompt, however long it is; and then the shortest, within the budget."""
        prompts = sorted(self.running + self.waiting, key=_BY_ARRIVAL)
        chunks: dict[Sequence, Chunk] = {}
        for sequence in prompts[:1] + sorted(prompts[1:], key=lambda other: len(other.tokens)):
            if chunks:
                budget -= len(sequence.tokens)
            if budget <= 0 or not (sequence.blocks or self._admit(sequence)):
                break
            chunks[sequence] = self.next_chunk(sequence, len(sequence.tokens))
        return Schedule([], chunks)

    def _ready_to_go_on(self) -> tuple[list[Sequence], list[Sequence]]:
        """The running sequences that have room: those that decode, and those still in a prompt."""
        size = self.block_size
        decoding = []
        begun = []
        for sequence in self.running:  # making room removes only from its end
            position = sequence.next_position
            if len(sequence.tokens) - 1 <= position < sequence.max_length - 1:
                if position % size or self._make_room(sequence):
                    decoding.append(sequence)
            elif position < len(sequence.tokens) and self._make_room(sequence):
                begun.append(sequence)
        if short := self._short_context:  # one that outgrows it in flight is about to restart
            decoding = [s for s in decoding if s.long_rope or s.next_position < short]
        return decoding, begun

    def _ready_prompts(self, begun: list[Sequence]) -> list[Sequence]:
        """Those that are under way and those that could start, oldest first."""
        if not self.waiting or len(self.running) >= self.max_batch:
            return begun
        # Its last chunk may be in flight, and so not published yet.
        leader = next((s for s in self.running if len(s.tokens) - s.num_computed_tokens > 1), None)
        ready = []
        for sequence in self.waiting:
            self._look_up_prefix(sequence)
            if not leader or not self._awaits_prefix(sequence, leader):
                ready.append(sequence)
        return sorted(begun + ready, key=_BY_ARRIVAL)

    def _divide(
        self, prompts: list[Sequence], budget: int, long_prompt_budget: int
    ) -> dict[Sequence, int]:
        """The oldest prompt gets a quarter, so that none starves, and then each has its turn.

        A prompt is admitted only at its turn, when what it shares with earlier ones is cached.
        """
        counts: dict[Sequence, int] = {}
        while prompts and budget > 0:
            is_first_turn = not counts
            sequence = prompts[0] if is_first_turn else _next_in_turn(prompts, self.running)
            if not sequence.blocks and not self._admit(sequence):
                prompts = [other for other in prompts if other.blocks]
                continue
            room = min(budget, long_prompt_budget) if _is_long(sequence) else budget
            if is_first_turn:
                room = ceil_div(room, 4)
            else:
                prompts.remove(sequence)
            given = counts.get(sequence, 0)
            count = max(0, min(room, self._longest_chunk(sequence) - given))
            if count:
                count += _rest_of_picture(sequence, given + count)
                counts[sequence] = given + count
            budget -= count
            if _is_long(sequence):
                long_prompt_budget -= count
            if long_prompt_budget <= 0:
                prompts = [other for other in prompts if not _is_long(other)]
        return counts

    def _reusable_blocks(self, sequence: Sequence) -> int:
        """How many may come from the prefix cache, which holds no logits."""
        return sequence.next_logits_position // self.block_size

    def _look_up_prefix(self, sequence: Sequence) -> None:
        found = sequence.num_prefix_tokens // self.block_size
        for index in range(found, self._reusable_blocks(sequence)):
            if not self.pool.is_published(sequence.digest(index, self.block_size)):
                break
            sequence.num_prefix_tokens += self.block_size

    def _awaits_prefix(self, sequence: Sequence, leader: Sequence) -> bool:
        """Whether an older prompt is about to compute the very block that `sequence` needs next."""
        size = self.block_size
        index = sequence.num_prefix_tokens // size
        return (
            self._reuses_prefixes
            and leader.id < sequence.id
            and index == leader.num_computed_tokens // size
            and index < len(leader.tokens) // size
            and index < self._reusable_blocks(sequence)
            and leader.digest(index, size) == sequence.digest(index, size)
        )

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.max_batch:
            return False
        size = self.block_size
        digests = (sequence.digest(index, size) for index in range(self._reusable_blocks(sequence)))
        cached = list(itertools.takewhile(self.pool.is_published, digests))
        partial_pool = self.states or self.windows  # no family has both
        prefix = partial_pool.reusable(cached) if partial_pool else cached
        # Blocks for the whole prompt, so that no prefill is begun only to be preempted.
        allocation = self.pool.acquire(ceil_div(len(sequence.tokens), size), prefix)
        if allocation is None:
            return False
        if self.windows and not self.windows.admit(sequence, prefix):
            self.pool.release(allocation.blocks)
            return False
        if self.states:
            self.states.admit(sequence, prefix, len(cached))
        reused_tokens = allocation.num_reused * size
        sequence.blocks = allocation.blocks
        sequence.num_computed_tokens = reused_tokens
        sequence.next_position = reused_tokens
        sequence.num_prefix_tokens = reused_tokens
        self.tables.admit(sequence)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(reused_tokens, sequence.num_prompt_tokens)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_BY_ARRIVAL)
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Give `sequence` its blocks, preempting the youngest; False if it has to sit out."""
        while not self._grow(sequence, max(len(sequence.tokens), sequence.next_position + 1)):
            if sequence.is_in_flight:  # which may yet end it, or let it give blocks back
                return False
            youngest = self.running[-1]
            self.preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def _grow(self, sequence: Sequence, length: int) -> bool:
        """Give it blocks for `length` tokens, if that many are free."""
        held = len(sequence.blocks)
        missing = ceil_div(length, self.block_size) - held
        if missing > 0:
            blocks = self.pool.acquire_new(missing)
            if not blocks:
                return False
            sequence.blocks += blocks
        has_room = not self.windows or self.windows.grow(sequence, length)
        self.tables.extend(sequence, held)
        return has_room

    def _longest_chunk(self, sequence: Sequence) -> int:
        count = self.states.longest_chunk(sequence) if self.states else sequence.num_pending_tokens
        if sequence.job.task == "embed":
            return count
        without_logits = max(0, sequence.next_logits_position - sequence.next_position)
        return min(count, without_logits + _MAX_SCORED_ROWS)


def _is_long(sequence: Sequence) -> bool:
    return len(sequence.tokens) - sequence.num_prefix_tokens > _LONG_PROMPT


def _next_in_turn(prompts: list[Sequence], running: list[Sequence]) -> Sequence:
    """The least served tenant's oldest; but a prompt overtakes one with twice as much left."""
    prompts = of_least_served(prompts, running)
    chosen = prompts[0]
    for sequence in prompts:
        if 2 * sequence.num_pending_tokens <= chosen.num_pending_tokens:
            chosen = sequence
    return chosen


def _rest_of_picture(sequence: Sequence, count: int) -> int:
    """The tokens that must join the next `count`, even beyond the budget, since those see them."""
    end = sequence.next_position + count
    return sum(picture.end - end for picture in sequence.pictures_in(end, end) if picture.is_joint)
