"""The processes of a replica's other ranks, as its first rank sees them.

The first rank schedules and samples. Each follower holds a shard, and repeats the calls that it is
sent. A rank that falls out of step cannot be brought back, so any loss is final for all of them.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import fields
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

from serve_app.backends.context import LoadContext
from serve_app.backends.torch import ranks
from serve_app.errors import SetupError, first_line

_PROGRAM = "serve_app.backends.torch.follow"
_LAST_WORDS_S = 2  # a broken collective shows a moment before the end of the process that broke it
READY = "ready"


class RankLostError(Exception):
    """The ranks are out of step, so the replica can compute no more."""


class _Follower(NamedTuple):
    """One process. It ends when its standard input closes, however this one ends."""

    rank: int
    process: subprocess.Popen[bytes]
    connection: Connection


class Followers:
    """Starts the other ranks, sends them calls, and sets `lost` when one of them ends."""

    def __init__(self, context: LoadContext, lost: Future[BaseException]) -> None:
        self._lost = lost
        config = context.config
        folder = tempfile.TemporaryDirectory(prefix="tokenray-ranks-")
        self._all = [_start(rank, folder.name) for rank in range(1, config.rank_count)]
        self.close = weakref.finalize(self, _stop, self._all, folder, lost)
        self.close.atexit = False  # they end with this process anyway, and that is no loss
        # Threads cannot be sent, so each follower starts its own team.
        sent = {field.name: getattr(context, field.name) for field in fields(context)}
        del sent["team"]
        for follower in self._all:
            with suppress(OSError):  # which the lack of its answer shows too
                follower.connection.send(sent)
            # Joining would wait for half an hour for one that has failed to start.
            if (answer := _hear(follower)) != READY:
                self.close()
                raise SetupError(answer)
        ranks.join(0, config, Path(folder.name))
        self._loaded = threading.Event()
        for follower in self._all:
            arguments = follower, lost, self._loaded
            threading.Thread(target=_watch, args=arguments, daemon=True).start()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around the first rank's load. If a follower's has failed, that is the error to show."""
        try:
            yield
        except SetupError:
            self.close()
            raise
        except Exception as error:
            cause = self._give_up(error)
            raise SetupError(str(cause)) from error
        self._loaded.set()

    @contextmanager
    def calling(self, method: str, argument: object) -> Iterator[None]:
        """Have each follower call a method of its backend, while this rank runs the block."""
        if self._lost.done():
            raise RankLostError(str(self._lost.result()))
        message = pickle.dumps((method, argument))
        try:
            for follower in self._all:
                follower.connection.send_bytes(message)
            yield
        except Exception as error:  # even a lack of memory: the others wait in a collective
            raise RankLostError(str(self._give_up(error))) from error

    def _give_up(self, error: Exception) -> BaseException:
        """Stops all followers, and returns the first cause."""
        with suppress(TimeoutError):
            self._lost.result(_LAST_WORDS_S)
        _report(self._lost, f"its rank 0 failed: {first_line(error)}")
        self.close()
        return self._lost.result()


def _start(rank: int, folder: str) -> _Follower:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", _PROGRAM, str(rank), str(theirs.fileno()), folder],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # Ray adds to it
        )
    return _Follower(rank, process, ours)


def _hear(follower: _Follower) -> str:
    """Wait for what it says next, or for its end."""
    try:
        return str(follower.connection.recv())
    except (EOFError, OSError):
        return f"its rank {follower.rank} ended with status {follower.process.wait()}"


def _watch(follower: _Follower, lost: Future[BaseException], loaded: threading.Event) -> None:
    """Once it is ready, a follower speaks only to say why it ends."""
    # Later, `lost` ends the replica, and an aborted step could give a stream a wrong token first.
    if _report(lost, _hear(follower)) and not loaded.is_set():
        ranks.abort()


def _report(lost: Future[BaseException], cause: str) -> bool:
    """Whether it is the first loss."""
    try:
        lost.set_result(RankLostError(cause))
    except InvalidStateError:
        return False
    return True


def _stop(
    followers: Sequence[_Follower],
    folder: tempfile.TemporaryDirectory[str],
    lost: Future[BaseException],
) -> None:
    _report(lost, "its ranks have been stopped")
    for follower in followers:
        follower.process.kill()
        follower.process.communicate()
    ranks.leave()
    folder.cleanup()
