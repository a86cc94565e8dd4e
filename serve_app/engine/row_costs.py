"""What more rows add to a step's time, as learned on this machine."""

import math
from dataclasses import dataclass

_LEARNING_RATE = 0.2
_MOST_ERROR = 0.2  # of a ratio's logarithm; beyond that, something else has held a step up
_LEAST_COST = 0.005
_MOST_COST = 1.0


@dataclass
class RowCosts:
    """What one more row adds to a step, as a share of the time of a step with one row."""

    memory_bound_rows: int  # up to here a step mostly waits for its weights
    memory_bound: float
    compute_bound: float
    max_rows: int  # with this many, a batch is full
    _last_step: tuple[int, float] | None = None

    def of_step(self, rows: int) -> float:
        memory_bound, compute_bound = self._parts(rows)
        return 1 + memory_bound + compute_bound

    def learn(self, rows: int, seconds: float) -> None:
        """From a step that only decoded, beside the one before it.

        Only their ratio counts, since the machine's speed and the context's length drift.
        """
        before = self._last_step
        self._last_step = (rows, seconds) if rows <= self.max_rows and seconds > 0 else None
        if not (before and self._last_step):
            return
        other_rows, other_seconds = before
        cost = self.of_step(rows)
        other_cost = self.of_step(other_rows)
        error = math.log(seconds / other_seconds) - math.log(cost / other_cost)
        step = _LEARNING_RATE * max(-_MOST_ERROR, min(_MOST_ERROR, error))
        # Gradient descent, in which each cost moves by its part in the ratio.
        parts = zip(self._parts(rows), self._parts(other_rows), strict=True)
        slopes = [own / cost - other / other_cost for own, other in parts]
        size = sum(map(abs, slopes))
        if size:
            self.memory_bound = _bounded(self.memory_bound * math.exp(step * slopes[0] / size))
            self.compute_bound = _bounded(self.compute_bound * math.exp(step * slopes[1] / size))

    def _parts(self, rows: int) -> tuple[float, float]:
        first_rows = min(rows, self.memory_bound_rows)
        return (first_rows - 1) * self.memory_bound, (rows - first_rows) * self.compute_bound


def _bounded(cost: float) -> float:
    return max(_LEAST_COST, min(_MOST_COST, cost))
