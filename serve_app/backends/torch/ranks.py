"""The collectives of tensor parallelism. A rank is one process, with one part of every layer."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, distributed

from serve_app.engine.config import EngineConfig
from serve_app.planning.machine import thread_count

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LONGEST_WAIT = timedelta(minutes=30)  # for a rank that is slow to load; `step_s` bounds a step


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
        if self._is_alone or not len(part):
            return part.repeat(1, self.count)[:, :width]
        parts = [part.new_empty(part.shape) for _ in range(self.count)]
        distributed.all_gather(parts, part.contiguous())
        return torch.cat(parts, 1)[:, :width]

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


def own_ranks(config: EngineConfig) -> Ranks:
    """A process that has not joined the others yet is the first, which starts them."""
    has_joined = config.tensor_parallel and distributed.is_initialized()
    return Ranks(distributed.get_rank() if has_joined else 0, config.rank_count)


def join(rank: int, config: EngineConfig, folder: Path) -> None:
    """Wait for all ranks. They share a machine, so they meet in a file and listen on loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _LOOPBACK
    torch.set_num_threads(max(1, thread_count(config) // config.rank_count))
    if config.device == "cuda":
        torch.cuda.set_device(rank)
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if config.device == "cuda" else "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=config.rank_count,
        timeout=_LONGEST_WAIT,
    )


def abort() -> None:
    """End a GPU's wait for a rank that has gone. What it was computing is then nonsense."""
    if group := distributed.group.WORLD:
        group.abort()


def leave() -> None:
    if distributed.is_initialized():
        abort()  # or NCCL would wait for the others to leave too
        distributed.destroy_process_group()
