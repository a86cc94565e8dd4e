"""A replica's devices. Every call that needs real hardware is here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from serve_app.backends.torch.ranks import Ranks, own_ranks
from serve_app.engine.config import EngineConfig
from serve_app.engine.fast_paths import FastPaths
from serve_app.errors import SetupError
from serve_app.planning.gpu_memory import allocator_limit, place_layers


class Devices:
    """The devices of one replica, with their allocator capped at its share."""

    all: list[torch.device]
    totals: list[int]  # each one's memory
    share: float
    has_bfloat16: bool
    has_triton: bool  # and graphs
    has_float8 = False  # products and conversions of FP8
    ranks = Ranks()

    @cached_property
    def fast_paths(self) -> FastPaths:
        """What the checks at load have found on these devices."""
        return FastPaths()

    @property
    def limits(self) -> list[int]:
        return [allocator_limit(total, self.share, self.ranks.count) for total in self.totals]

    def compute_type(self, config: EngineConfig, stated: str) -> torch.dtype:
        """`stated` is the type that the checkpoint names."""
        dtype: torch.dtype = getattr(torch, config.gpu_dtype(stated))
        return torch.float16 if dtype == torch.bfloat16 and not self.has_bfloat16 else dtype

    def place(
        self, layers: Sequence[int], rest: int, split_gib: Sequence[float] | None
    ) -> list[torch.device]:
        """Each layer's device, from the layers' bytes and those of all other weights."""
        places = place_layers(layers, rest, self.totals, self.share, split_gib)
        return [self.all[place] for place in places]

    def held(self) -> list[int]:
        """The bytes in use on each device."""
        raise NotImplementedError

    def peak(self, work: Callable[[], object]) -> list[int]:
        """The most bytes that each device holds during `work`."""
        raise NotImplementedError

    def capture(self, work: Callable[[], object], device: torch.device) -> Callable[[], object]:
        """Record `work`, which runs on that one device, as a graph, and return what replays it."""
        raise NotImplementedError


class HostCpu(Devices):
    """The CPU, which computes in float32, and whose memory is not measured."""

    has_triton = False

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.all = [torch.device("cpu")]

    def compute_type(self, config: EngineConfig, stated: str) -> torch.dtype:
        return torch.float32

    def place(
        self, layers: Sequence[int], rest: int, split_gib: Sequence[float] | None
    ) -> list[torch.device]:
        return self.all * len(layers)


class CudaGpus(Devices):
    """The first CUDA GPUs that the process sees, which in a replica are all that Ray gave it.

    With tensor parallelism, a rank has only its own one of them.
    """

    has_triton = True

    def __init__(self, share: float, ranks: Ranks = Devices.ranks) -> None:
        count = max(1, int(share))
        found = torch.cuda.device_count()
        if found < count:
            raise SetupError(
                f"it needs {count} CUDA GPU{'s' * (count > 1)}, but torch finds {found}; "
                "install a CUDA build of torch, or set 'device: cpu'"
            )
        self.share = share
        self.ranks = ranks
        cards = [torch.cuda.get_device_properties(index) for index in range(count)]
        own = [ranks.index] if ranks.count > 1 else range(count)
        self.all = [torch.device("cuda", index) for index in own]
        self.totals = [cards[index].total_memory for index in own]
        self.has_bfloat16 = all(card.major >= 8 for card in cards)
        self.has_float8 = has_float8(cards)
        for device, limit, total in zip(self.all, self.limits, self.totals, strict=True):
            torch.cuda.set_per_process_memory_fraction(limit / total, device)
        self._recorders: dict[torch.device, tuple[Any, Any]] = {}

    def held(self) -> list[int]:
        torch.cuda.empty_cache()
        return [torch.cuda.memory_reserved(device) for device in self.all]

    def peak(self, work: Callable[[], object]) -> list[int]:
        torch.cuda.empty_cache()
        for device in self.all:
            torch.cuda.reset_peak_memory_stats(device)
        work()
        return [torch.cuda.max_memory_reserved(device) for device in self.all]

    def capture(self, work: Callable[[], object], device: torch.device) -> Callable[[], object]:
        cuda: Any = torch.cuda
        # Graphs can share memory, since they take turns and leave their results outside the pool.
        if device not in self._recorders:
            self._recorders[device] = cuda.Stream(device), cuda.graph_pool_handle()
        stream, pool = self._recorders[device]
        graph = cuda.CUDAGraph()
        cuda.synchronize(device)
        with cuda.device(device), cuda.stream(stream):
            work()  # compiles kernels and makes cuBLAS's workspace, which a capture must not
            # A capture that fails half-way is hard to recover from, so look for the usual cause.
            with forbidding_waits():
                work()
            with cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                work()
        cuda.synchronize(device)
        replay: Callable[[], object] = graph.replay  # on the current stream of the graph's device
        return replay


class AppleGpu(Devices):
    """A Mac's GPU, through MPS."""

    has_bfloat16 = True
    has_triton = False

    def __init__(self) -> None:
        if not torch.backends.mps.is_available():
            raise SetupError("torch finds no MPS device here; set 'device: cpu'")
        self.share = 1.0
        self.all = [torch.device("mps", 0)]
        self.totals = [torch.mps.recommended_max_memory()]
        torch.mps.set_per_process_memory_fraction(self.limits[0] / self.totals[0])

    def held(self) -> list[int]:
        torch.mps.empty_cache()
        return [torch.mps.driver_allocated_memory()]

    def peak(self, work: Callable[[], object]) -> list[int]:
        work()  # MPS records no peak, but its allocator keeps what it has taken
        return [torch.mps.driver_allocated_memory()]


def has_float8(cards: Sequence[Any]) -> bool:
    return all((card.major, card.minor) >= (8, 9) for card in cards)


def open_devices(config: EngineConfig) -> Devices:
    ranks = own_ranks(config)
    if config.device == "cuda":
        return CudaGpus(config.gpu_share, ranks)
    return AppleGpu() if config.device == "mps" else HostCpu(ranks)


@contextmanager
def forbidding_waits() -> Iterator[None]:
    """Makes torch raise where the host would wait for a CUDA device."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
