"""How many tokens of long prompts a step may take without making other streams stutter."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SMOOTH_STEP_S = 0.1
_SLOWDOWN = 3  # for a model that is slow anyway: how many times its quickest step a step may take
_FIRST_TOKENS, _FEWEST_TOKENS = 32, 8


class Pacer:
    """Learns from the clock, since a token's cost depends on model, machine and context."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.allowance = _FIRST_TOKENS
        self._clock = clock
        self._quickest_s: float | None = None  # of the steps that had only streams

    @contextmanager
    def timing(self, streams: int, prompt_tokens: int) -> Iterator[None]:
        began = self._clock()
        yield
        seconds = max(1e-6, self._clock() - began)
        if not streams:  # then a GPU is not waited for, and the time says nothing
            return
        if not prompt_tokens:
            self._quickest_s = min(self._quickest_s or math.inf, seconds)
        elif prompt_tokens >= min(self.allowance, _FIRST_TOKENS):  # else fixed costs dominate
            target_s = max(_SMOOTH_STEP_S, _SLOWDOWN * (self._quickest_s or 0))
            fitting = int((streams + prompt_tokens) * target_s / seconds) - streams
            # However many streams there are, prompts get half of the rows.
            self.allowance = max(_FEWEST_TOKENS, streams, min(fitting, 2 * self.allowance))
