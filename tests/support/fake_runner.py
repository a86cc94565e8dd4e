import zlib

import numpy as np

VOCABULARY = 8


def next_token(context):
    return zlib.crc32(bytes(context)) % VOCABULARY


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeRunner:
    """Its cache holds the tokens themselves, and its answer hashes what it reads back from there.

    So a block that is shared, lost or overwritten wrongly changes the answer.
    """

    name, device = "fake", "cpu"
    block_size, shares_blocks = 4, True
    next_token = staticmethod(next_token)

    def __init__(self, block_count=64, max_step_tokens=16, max_context=64):
        self.block_count, self.max_context = block_count, max_context
        self.max_step_tokens = max_step_tokens
        self.cache = np.full((block_count, self.block_size), 255, np.uint8)
        self.steps = []  # the (start, length) of each chunk

    def forward(self, batch):
        self.steps.append([(chunk.start, len(chunk.tokens)) for chunk in batch])
        for chunk in batch:
            for position, token in enumerate(chunk.tokens, chunk.start):
                block, slot = divmod(position, self.block_size)
                self.cache[chunk.blocks[block], slot] = token
        answers = []
        for chunk in batch:
            end = chunk.start + len(chunk.tokens)
            context = self.cache[list(chunk.blocks)].ravel().tolist()
            answers += [self.next_token(context[: n + 1]) for n in range(end - chunk.logits, end)]
        return np.eye(VOCABULARY, dtype=np.float32)[answers]


class Knowing:
    """A drafter that has seen the texts to come, and errs only at the positions `wrong_at`."""

    cost = 0.0

    def __init__(self, texts, wrong_at=()):
        self.texts, self.wrong_at = texts, wrong_at

    def chances(self, sequence):
        return [0.99] * 6

    def guess(self, counts):
        return {sequence: self._rest(sequence)[:count] for sequence, count in counts.items()}

    def forget(self, sequence):
        pass

    def _rest(self, sequence):
        known = sequence.tokens.tolist()
        text = next((text for text in self.texts if text[: len(known)] == known), [])
        return [token ^ (at in self.wrong_at) for at, token in enumerate(text)][len(known) :]
