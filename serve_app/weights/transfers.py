"""Running downloads in parallel, and telling how far they are."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

OnProgress = Callable[[int, int], None]  # bytes done, bytes in all
Advance = Callable[[int], None]  # bytes that have just arrived
Transfer = Callable[[Advance], object]

_THREADS = 8
_listener: ContextVar[OnProgress] = ContextVar("listener", default=lambda done, total: None)


@contextmanager
def reporting(on_progress: OnProgress) -> Iterator[None]:
    """Hear of the downloads that this thread starts. If `on_progress` raises, they stop."""
    token = _listener.set(on_progress)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress_bar(title: str) -> Iterator[None]:
    # The delay keeps it away when there is nothing to download.
    with tqdm(desc=title, unit="B", unit_scale=True, delay=0.5, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        with reporting(show):
            yield


def run_transfers(transfers: Sequence[Transfer], total: int) -> None:
    """The first failure, or an interrupt, stops the others at their next bytes."""
    on_progress = _listener.get()
    stopped = threading.Event()
    lock = threading.Lock()
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        if stopped.is_set():
            raise CancelledError
        with lock:
            done += count
            on_progress(min(done, total), total)  # a retry sends some bytes twice

    advance(0)
    threads = ThreadPoolExecutor(_THREADS)
    try:
        for future in as_completed([threads.submit(transfer, advance) for transfer in transfers]):
            future.result()
    finally:
        stopped.set()
        threads.shutdown(cancel_futures=True)
    on_progress(total, total)
