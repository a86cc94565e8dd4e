"""How many tokens of long prompts a step may take without making other streams stutter."""

import math
from collections.abc import Callable

_SMOOTH_STEP_S = 0.1
_SLOWDOWN = 3  # for a model that is slow anyway: how many times its quickest step a step may take
_INITIAL_BUDGET = 32
_MIN_BUDGET = 8


class Pacer:
    """Sets a step's budget for long prompts from how long steps take.

    It learns from the clock, since a token's cost depends on model, machine and context.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.long_prompt_budget = _INITIAL_BUDGET
        self.clock = clock
        self._last_end = -math.inf
        self._quickest_s: float | None = None  # of the steps that only decoded

    def record(self, began: float, decode_tokens: int, prompt_tokens: int) -> None:
        """A step has just ended. If it was launched ahead, it waited for the one before."""
        now = self.clock()
        seconds = max(1e-6, now - max(began, self._last_end))
        self._last_end = now
        if not decode_tokens:  # then a GPU is not waited for, and the time says nothing
            return
        if not prompt_tokens:
            self._quickest_s = min(self._quickest_s or math.inf, seconds)
            return
        if prompt_tokens < min(self.long_prompt_budget, _INITIAL_BUDGET):  # fixed costs dominate
            return
        target_s = max(_SMOOTH_STEP_S, _SLOWDOWN * (self._quickest_s or 0))
        fitting = int((decode_tokens + prompt_tokens) * target_s / seconds) - decode_tokens
        grown = min(fitting, 2 * self.long_prompt_budget)
        # However many streams there are, prompts get half of the rows.
        self.long_prompt_budget = max(_MIN_BUDGET, decode_tokens, grown)
