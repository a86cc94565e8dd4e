"""Many streams' items in one message, since Ray's cost is per message and not per byte.

Each stream is a call of its own, which Ray routes, counts and cancels. That call is the stream's
direct way. Items that are due at one process together go there in a bundle instead. They are
numbered, so that the receiver has each once and in order, whichever way it came.
"""

import asyncio
import contextvars
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

Numbered: TypeAlias = tuple[int, Any]
Bundle: TypeAlias = list[tuple[int, list[Numbered]]]  # by the id of each stream's inbox

_FEWEST_STREAMS = 4  # a bundle is a call, which costs about as much as this many direct messages
_DELIVERY_S = 2.0

_inboxes: dict[int, "Inbox"] = {}  # those of this process


class Address(NamedTuple):
    """Where a stream's items go."""

    actor_name: str
    inbox: int


class Inbox:
    """The receiving end of a stream. Until it is closed, it gives `on_item` each item in turn."""

    def __init__(self, on_item: Callable[[Any], object]) -> None:
        self.id = secrets.randbits(63)  # a late bundle may reach a successor of the same name
        self.loop = asyncio.get_running_loop()
        self._on_item = on_item
        self._next_number = 0
        self._early: dict[int, Any] = {}  # they have overtaken a direct message
        _inboxes[self.id] = self

    def receive(self, items: list[Numbered]) -> None:
        for number, item in items:
            if number >= self._next_number:
                self._early[number] = item
        while self._next_number in self._early:
            self._on_item(self._early.pop(self._next_number))
            self._next_number += 1

    def close(self) -> None:
        _inboxes.pop(self.id, None)


def deliver(bundle: Bundle) -> None:
    """Call it in the receiving process, on any thread."""
    for inbox_id, _ in bundle:
        if inbox := _inboxes.get(inbox_id):
            inbox.loop.call_soon_threadsafe(_unpack, bundle)  # they all have the same loop
            return


def _unpack(bundle: Bundle) -> None:
    for inbox_id, items in bundle:
        if inbox := _inboxes.get(inbox_id):
            inbox.receive(items)


class Outbox:
    """The sending end of a stream. `send_directly` puts items on the stream's own call."""

    def __init__(
        self, bundler: "Bundler", inbox: int, send_directly: Callable[[list[Numbered]], object]
    ) -> None:
        self.inbox = inbox
        self.count = 0
        self.unconfirmed: list[Numbered] = []  # they wait for a bundle, or are in one
        self._bundler = bundler
        self._send_directly = send_directly

    def send(self, item: Any, directly: bool = False) -> None:
        """Send the last item `directly`: the call must not end with a bundle still to come."""
        self.unconfirmed.append((self.count, item))
        self.count += 1
        if directly:
            self.flush()
        else:
            self._bundler.add(self)

    def flush(self) -> None:
        if items := self.unconfirmed:
            self.unconfirmed = []
            self._send_directly(items)

    def confirm(self, number: int) -> None:
        """All items up to this one have arrived."""
        self.unconfirmed = [item for item in self.unconfirmed if item[0] > number]


class Bundler:
    """Sends the items that are due at one process. `call` runs `deliver` there.

    One bundle is on its way at a time, so a receiver that is behind gets fewer and larger ones.
    """

    def __init__(self, call: Callable[[Bundle], Awaitable[object]]) -> None:
        self._call = call
        self._due: dict[Outbox, None] = {}
        self._sending: asyncio.Task[None] | None = None

    def add(self, outbox: Outbox) -> None:
        self._due[outbox] = None
        if self._sending is None:
            # It starts after the other streams that are ready, and belongs to none of them.
            self._sending = asyncio.create_task(self._send_all(), context=contextvars.Context())

    async def _send_all(self) -> None:
        while self._due:
            outboxes = [outbox for outbox in self._due if outbox.unconfirmed]
            self._due = {}
            if len(outboxes) < _FEWEST_STREAMS or not await self._send_bundle(outboxes):
                for outbox in outboxes:
                    outbox.flush()
        self._sending = None

    async def _send_bundle(self, outboxes: list[Outbox]) -> bool:
        bundle = [(outbox.inbox, outbox.unconfirmed.copy()) for outbox in outboxes]
        try:
            async with asyncio.timeout(_DELIVERY_S):
                await self._call(bundle)
        except Exception:  # whatever is wrong, each stream's own call will tell
            return False
        for outbox, (_, items) in zip(outboxes, bundle, strict=True):
            outbox.confirm(items[-1][0])
        return True
