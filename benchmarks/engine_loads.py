"""Loads for an engine in this process, whose prompts are random tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from serve_app.engine.core import Engine
from serve_app.engine.sequence import Sequence
from serve_app.types import Job, SamplingParams

CHAT = SamplingParams(temperature=0.6, top_p=0.9)


class Streams:
    """A fixed number of streams. With `answer`, each ends near that length, and another arrives."""

    def __init__(
        self,
        engine: Engine,
        count: int,
        prompt: int,
        answer: int | None = None,
        sampling: SamplingParams = CHAT,
        vocabulary: int = 300,
    ) -> None:
        self._engine = engine
        self._lengths = prompt, answer
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._random = np.random.default_rng()
        self._ended_tokens = 0
        self._sequences = [self._arrive() for _ in range(count)]

    @property
    def tokens(self) -> int:
        """Generated so far."""
        return self._ended_tokens + sum(s.num_generated_tokens for s in self._sequences)

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self._engine.step()
            for index, sequence in enumerate(self._sequences):
                if sequence.progress.is_last:
                    if sequence.progress.error:
                        raise sequence.progress.error
                    self._ended_tokens += sequence.num_generated_tokens
                    self._sequences[index] = self._arrive()

    @contextmanager
    def under_way(self) -> Iterator["Streams"]:
        """Inside, each of the first prompts has been read."""
        first = self._sequences[:]
        while not all(sequence.num_generated_tokens for sequence in first):
            self.run(1)
        try:
            yield self
        finally:
            for sequence in self._sequences:
                self._engine.cancel(sequence)

    def _arrive(self) -> Sequence:
        prompt, answer = self._lengths
        tokens = self._random.integers(3, self._vocabulary, prompt).tolist()
        length = answer and int(self._random.integers(answer // 2, answer * 3 // 2 + 1))
        seed = int(self._random.integers(2**62))
        return self._engine.add(Job(tokens, replace(self._sampling, max_tokens=length, seed=seed)))
