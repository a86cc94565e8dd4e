import zlib
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from serve_app.backends.cpu.sampler import CpuSampler
from serve_app.engine.cache_spec import CacheSpec
from serve_app.engine.fast_paths import FastPaths
from serve_app.engine.sampling import PendingSamples
from serve_app.kernels.cpu.team import Team

VOCABULARY, BLOCK_SIZE = 8, 4
PAGED = CacheSpec((), BLOCK_SIZE)
OWN_CACHES = CacheSpec((), BLOCK_SIZE, can_reuse_prefix=False, can_undo_step=False)


def next_token(context):
    return zlib.crc32(bytes(context)) % VOCABULARY


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def spans(batch):
    """Each sequence's first position, and its number of tokens."""
    return [(int(batch.positions[rows.start]), len(rows)) for rows in batch.row_ranges]


class FakeRunner:
    """Its cache holds the tokens themselves, and its answer hashes what it reads back from there.

    So a block that is shared, lost or overwritten wrongly changes the answer.
    """

    name, device, adapter_names = "fake", "cpu", ()
    cache_spec = PAGED
    can_overlap = False
    sampler = CpuSampler(Team(1))
    next_token = staticmethod(next_token)

    def __init__(self, block_count=64, max_step_tokens=16, max_context=64):
        self.block_count, self.max_context = block_count, max_context
        self.max_step_tokens = max_step_tokens
        self.cache = np.full((block_count, BLOCK_SIZE), 255, np.uint8)
        self.fast_paths = FastPaths()
        self.lost = Future()
        self.steps = []  # the spans of each

    def forward(self, batch):
        self.steps.append(spans(batch))
        self.cache.ravel()[batch.slots(BLOCK_SIZE)] = batch.tokens
        answers = []
        for row in batch.logit_rows:
            context = self.cache[batch.block_tables[batch.row_sequences[row]]].ravel()
            answers.append(self.next_token(context[: batch.positions[row] + 1].tolist()))
        return np.eye(VOCABULARY, dtype=np.float32)[answers]

    def release(self, sequence_id):
        pass


class _LaunchingSampler(CpuSampler):
    def launch(self, logits, rows):
        samples = self.sample(logits, rows)
        return PendingSamples(np.maximum(samples.tokens, 0), lambda: samples)


def overlapping(runner):
    """Make a fake runner take tokens from the step before, and reuse its logits, as a GPU does."""
    forward = runner.forward
    buffer = np.empty((1024, VOCABULARY), np.float32)
    runner.unread_tokens = 0

    def forward_ahead(batch):
        tokens = batch.tokens.copy()
        if unread := np.flatnonzero(tokens < 0).tolist():
            tokens[unread] = batch.sampled[~tokens[unread]]
        runner.unread_tokens += len(unread)
        buffer[: len(batch.logit_rows)] = forward(replace(batch, tokens=tokens))
        return buffer[: len(batch.logit_rows)]

    runner.forward = forward_ahead
    runner.sampler = _LaunchingSampler(Team(1))
    runner.can_overlap = True
    return runner


class Knowing:
    """A drafter that has seen the texts to come, and errs only at the positions `wrong_at`."""

    cost = 0.0

    def __init__(self, texts, wrong_at=()):
        self.texts, self.wrong_at = texts, wrong_at

    def acceptance_rates(self, sequence):
        return [0.99] * 6

    def propose(self, counts):
        return {sequence: self._rest(sequence)[:count] for sequence, count in counts.items()}

    def forget(self, sequence):
        pass

    def _rest(self, sequence):
        known = sequence.tokens.tolist()
        text = next((text for text in self.texts if text[: len(known)] == known), [])
        return [token ^ (at in self.wrong_at) for at, token in enumerate(text)][len(known) :]
