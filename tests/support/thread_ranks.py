"""Ranks as threads, which start in no time. They take turns, as Triton's interpreter needs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import torch
from torch.distributed import ReduceOp

from serve_app.backends.torch import parallel, ranks
from serve_app.backends.torch.backend import TorchBackend


class ThreadCollectives:
    """What `ranks.py` calls of `torch.distributed`. Ranks that are out of step get an error."""

    ReduceOp = ReduceOp

    def __init__(self, count):
        self.calls = []  # the first rank's
        self._count = count
        self._offered = [None] * count
        self._barrier = threading.Barrier(count, timeout=120)
        self._turn = threading.Lock()
        self._own = threading.local()

    def run(self, work):
        """What `work` returns on each rank. Each makes all calls itself, as none is sent any."""
        with (
            patch.object(ranks, "distributed", self),
            patch.object(parallel, "ParallelBackend", TorchBackend),
            ThreadPoolExecutor(self._count) as pool,
        ):
            results = [pool.submit(self._run_rank, rank, work) for rank in range(self._count)]
        for result in results:
            if not isinstance(result.exception(), threading.BrokenBarrierError):
                result.result()  # the cause, before its consequences
        return [result.result() for result in results]

    def is_initialized(self):
        return True

    def get_rank(self):
        return self._own.rank

    def all_reduce(self, tensor, op=ReduceOp.SUM):
        parts = torch.stack(self._exchange("all_reduce", tensor))
        tensor.copy_(parts.amin(0) if op == ReduceOp.MIN else parts.sum(0))

    def all_gather(self, parts, tensor):
        for part, theirs in zip(parts, self._exchange("all_gather", tensor), strict=True):
            part.copy_(theirs)

    def broadcast(self, tensor, source):
        tensor.copy_(self._exchange("broadcast", tensor)[source])

    def _run_rank(self, rank, work):
        self._own.rank = rank
        try:
            with self._turn:
                return work()
        except BaseException:
            self._barrier.abort()
            raise

    def _exchange(self, call, tensor):
        assert tensor.is_contiguous()
        if self.get_rank() == 0:
            self.calls.append(call)
        self._offered[self.get_rank()] = (call, tensor.shape, tensor.dtype), tensor.clone()
        self._turn.release()
        try:
            self._barrier.wait()
            kinds, tensors = zip(*self._offered, strict=True)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        assert len(set(kinds)) == 1, kinds
        return tensors
