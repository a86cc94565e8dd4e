"""The collectives of tensor parallelism. A rank is one process, with one part of every layer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed


class Ranks:
    """This process's place among those of one replica. With one rank, nothing is launched.

    All ranks must make the same calls in the same order. A CUDA graph can hold those on tensors.
    """

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self.index = index
        self.count = count
        self._is_alone = count == 1

    def all_reduce(self, partial: Tensor) -> Tensor:
        """The sum over the ranks, in place. The tensor must be contiguous."""
        if not self._is_alone:
            distributed.all_reduce(partial)
        return partial

    def gather_columns(self, part: Tensor, width: int) -> Tensor:
        """[rows, width]: the ranks' equal parts side by side, without the last one's padding."""
        if self.count == 1:
            return part
        rows, columns = part.shape
        if self._is_alone or not rows:
            return part.repeat(1, self.count)[:, :width]
        parts = part.new_empty(self.count * rows, columns)
        distributed.all_gather_into_tensor(parts, part.contiguous())
        return parts.view(self.count, rows, columns).transpose(0, 1).flatten(1)[:, :width]

    def broadcast(self, values: Tensor) -> Tensor:
        """The first rank's values, in place. Only that rank samples, and so knows new tokens."""
        if not self._is_alone:
            distributed.broadcast(values, 0)
        return values

    def least(self, number: int) -> int:
        """The least of the ranks' numbers. The host waits for it."""
        if self._is_alone:
            return number
        numbers = torch.tensor([number])
        distributed.all_reduce(numbers, distributed.ReduceOp.MIN)
        return int(numbers)

    def all(self, holds: bool) -> bool:
        """Whether it holds on every rank."""
        return bool(self.least(int(holds)))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Skip the collectives, in a check that one rank may leave half-way."""
        was_alone = self._is_alone
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = was_alone
