"""Runs an engine on its own thread, and streams its results to asyncio."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from serve_app.engine.core import Engine
from serve_app.engine.sequence import Sequence
from serve_app.errors import GenerationError
from serve_app.types import Job, Progress

if TYPE_CHECKING:  # the engine also runs where llguidance is not installed
    from serve_app.engine.grammar import Grammar

logger = logging.getLogger(__name__)

# A report of eight tokens costs the front end little more than a report of one. So a stream's first
# and last tokens leave at once, and the others at this interval, those of all streams together.
_INTERVAL_S = 0.05
# Where the front end takes its time from the kernels' cores, the interval grows with the streams.
_INTERVAL_PER_STREAM_S = 0.012
_MAX_INTERVAL_S = 0.25


@dataclass(eq=False)
class _Stream:
    """The reports of one job, on their way to its reader."""

    reports: asyncio.Queue[Progress] = field(default_factory=asyncio.Queue)
    has_tokens: bool = False


class EngineLoop:
    """The thread that steps an engine, and the way to it from asyncio.

    Create it on the event loop that will call `stream`. If the engine fails, the thread ends and
    `failure` has the error. Its streams then stay silent, since their jobs are not at fault.
    """

    def __init__(self, engine: Engine, takes_all_cores: bool = False) -> None:
        self.engine = engine
        self._interval_per_stream_s = _INTERVAL_PER_STREAM_S * takes_all_cores
        self._event_loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[BaseException] = self._event_loop.create_future()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._sequences: dict[_Stream, Sequence] = {}  # the engine thread's own
        self._flushed_at = 0.0
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def step_age_s(self) -> float:
        """How long the step in progress has taken so far."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    async def stream(self, job: Job, grammar: "Grammar | None" = None) -> AsyncGenerator[Progress]:
        """Run a job. Closing the generator cancels it."""
        stream = _Stream()
        self._commands.put(partial(self._add, stream, job, grammar))
        try:
            while True:
                progress = await stream.reports.get()
                yield progress
                if progress.is_last:
                    return
        finally:
            self._commands.put(partial(self._cancel, stream))

    async def between_steps(self, change: Callable[[], None]) -> None:
        """Run `change` on the engine's thread. Its error is raised here, and stops no stream."""
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                change()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        outcome.set_running_or_notify_cancel()  # from here on it cannot be cancelled
        self._commands.put(run)
        await asyncio.wrap_future(outcome)

    def _add(self, stream: _Stream, job: Job, grammar: "Grammar | None") -> None:
        try:
            self._sequences[stream] = self.engine.add(job, grammar)
        except Exception:
            logger.exception("A job could not be started")
            failure = Progress(error=GenerationError("The model could not start this request."))
            self._event_loop.call_soon_threadsafe(_deliver, [(stream, failure)])

    def _cancel(self, stream: _Stream) -> None:
        if sequence := self._sequences.pop(stream, None):
            self.engine.cancel(sequence)

    def _run(self) -> None:
        try:
            self._step_until_closed()
        # A request's own errors never escape a step. A panic in a Rust library is no Exception.
        except BaseException as error:
            self._event_loop.call_soon_threadsafe(self.failure.set_result, error)

    def _step_until_closed(self) -> None:
        while True:
            while not self._sequences or not self._commands.empty():
                command = self._commands.get()
                if command is None:
                    return
                command()
            self._step_began = time.monotonic()
            self.engine.step()
            self._step_began = None
            self._report()

    def _report(self) -> None:
        now = time.monotonic()
        interval = max(_INTERVAL_S, self._interval_per_stream_s * len(self._sequences))
        flush = now - self._flushed_at >= min(interval, _MAX_INTERVAL_S)
        if flush:
            self._flushed_at = now
        due = []
        for stream, sequence in list(self._sequences.items()):
            progress = sequence.progress
            if progress.is_last:
                del self._sequences[stream]
            elif progress.tokens and (flush or not stream.has_tokens):
                stream.has_tokens = True
            elif not (progress.prompt_scores and flush):
                continue
            due.append((stream, sequence.report()))
        if due:
            self._event_loop.call_soon_threadsafe(_deliver, due)


def _deliver(reports: list[tuple[_Stream, Progress]]) -> None:
    for stream, progress in reports:
        stream.reports.put_nowait(progress)
