"""One job's call to a replica, as the ingress has it."""

import asyncio
from collections import deque
from functools import partial
from typing import Any

from serve_app.deployments import bundling
from serve_app.deployments.router import RoutedJob
from serve_app.errors import ReplicaLostError, RequestError
from serve_app.routing.bundles import Inbox
from serve_app.types import Progress

TICK_S = 0.5


class JobCall:
    """Sends a job, and collects its reports from the call and from bundles. `end` it later."""

    def __init__(self, method: Any, routed: RoutedJob, slow_reader_s: float) -> None:
        self.is_over = False  # `next` has given the last report
        self._routed = routed
        self._slow_reader_s = slow_reader_s
        self._reports: deque[Progress] = deque()
        self._has_last_report = False
        self._has_ended = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._unread_s = 0.0
        self._loop = asyncio.get_running_loop()
        self._inbox = Inbox(self._add)
        self._send = partial(method.remote, routed.job, bundling.address_of(self._inbox))
        self._response = self._send(routed=routed)
        self._reading = asyncio.create_task(self._read())
        self._timer = self._loop.call_later(TICK_S, self._tick)

    async def next(self) -> Progress | None:
        """The next report, or None at a tick. Raises what the call has raised."""
        self._unread_s = 0
        if not (self._reports or self._error):
            self._waiter = self._loop.create_future()
            await self._waiter
        if self._reports:
            self.is_over = self._reports[0].is_last
            return self._reports.popleft()
        if self._error:
            raise self._error
        return None

    def end(self, replica_lost: bool = False) -> None:
        """Free the job's place in the queue, or on its replica. Only the first time counts."""
        if self._has_ended:
            return
        self._has_ended = True
        self._timer.cancel()
        self._inbox.close()
        if not self._has_last_report:  # or the call is about to end by itself
            self._reading.cancel()
            self._response.cancel()  # Ray does not, when the caller goes away
            if self._routed.cancel_on_replica:  # nor here, if it was accepted a moment ago
                self._routed.cancel_on_replica()
        self._routed.release(replica_lost)

    async def _read(self) -> None:
        try:
            while not await self._read_response():
                self._routed.cancel_on_replica = None
                self._response = self._send(routed=self._routed)  # the router then pauses there
        except Exception as error:
            self._error = error
        else:
            self._error = ReplicaLostError("Its call has ended.")  # seen only with no last report
        self._wake()

    async def _read_response(self) -> bool:
        """False if the replica has turned the job away."""
        was_accepted = True
        async for items in self._response:
            was_accepted = bool(items)
            self._inbox.receive(items)
        return was_accepted

    def _add(self, progress: Progress) -> None:
        self._has_last_report = progress.is_last
        if self._reports and _are_only_tokens(self._reports[-1]) and _are_only_tokens(progress):
            self._reports[-1].tokens += progress.tokens  # who is behind gets fewer, larger chunks
        else:
            self._reports.append(progress)
        self._wake()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK_S, self._tick)
        if self._waiter and not self._waiter.done():
            self._wake()
        elif self._reports:
            self._unread_s += TICK_S
            if self._unread_s > self._slow_reader_s:  # it must not keep its slot on the replica
                self.end()
                self._reports.clear()
                self._error = RequestError("The client has stopped reading its answer.")

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _are_only_tokens(progress: Progress) -> bool:
    has_more = progress.scores or progress.prompt_scores or progress.is_last
    return bool(progress.tokens) and not has_more
