"""An ingress's side: it counts in memory, and talks to the ledger apart from any request."""

import asyncio
import itertools
import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any, Protocol

from prometheus_client import Metric

from serve_app.accounts.ledger import HEARTBEAT_S, Ledger, Reply, Statement
from serve_app.accounts.rates import Rates
from serve_app.accounts.usage import Account, Batch, UsageStore
from serve_app.errors import UnavailableError
from serve_app.types import RequestRecord

_PERIOD_S = 1.0


class AnyLedger(Protocol):
    """A `Ledger`, in this process or in another."""

    async def exchange(self, statement: Statement) -> Reply: ...

    async def usage(self, since: date, until: date) -> list[dict[str, Any]]: ...


class Accounts:
    """The rates, usage and metrics of one ingress. `collect` reads its metrics."""

    def __init__(
        self, ledger: AnyLedger | None = None, collect: Callable[[], list[Metric]] = list
    ) -> None:
        self.rates = Rates()
        self._ledger = ledger or Ledger(UsageStore())
        self._collect = collect
        self._id = uuid.uuid4().hex[:16]
        self._counts: defaultdict[Account, Counter[str]] = defaultdict(Counter)
        self._batch: Batch | None = None  # sent, and not known to be stored
        self._batch_numbers = itertools.count()
        self._shared_metrics: list[Metric] | None = None
        self._exchanging = asyncio.Lock()
        self._exchanged_at = 0.0

    def start(self, has_keys: bool) -> None:
        self._sharing = asyncio.create_task(self._keep_sharing(has_keys))

    def count(self, record: RequestRecord) -> None:
        """A request that has ended. It counts if it got as far as a model's queue."""
        if record.sent_at is None:
            return
        day = datetime.now(UTC).date().isoformat()
        self._counts[Account(day, record.key, record.key_name, record.model)].update(
            requests=1,
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cached_tokens,
            completion_tokens=record.completion_tokens,
        )

    async def flush(self) -> None:
        """Have all usage so far stored, if the ledger can be reached."""
        with suppress(UnavailableError):
            if self._batch:  # newer counts wait until this one is stored
                await self._exchange()
            if self._counts:
                await self._exchange()

    async def usage(self, since: date, until: date) -> list[dict[str, Any]]:
        await self.flush()
        return await self._ledger.usage(since, until)

    async def metrics(self) -> dict[str, list[Metric]]:
        """By ingress. Ours go through the ledger too, so no later scrape can see them smaller."""
        return (await self._exchange(wants_metrics=True)).metrics

    async def _keep_sharing(self, has_keys: bool) -> None:
        """With keys, an idle ingress must still hear what is spent at the others."""
        while True:
            is_due = has_keys or time.monotonic() > self._exchanged_at + HEARTBEAT_S
            try:
                if is_due or self._counts or self._batch or self._new_metrics() is not None:
                    await self._exchange()
            except UnavailableError:
                pass  # Serve is starting another manager
            except Exception:  # this must never end: limits would drift, and usage be lost
                logging.getLogger("ray.serve").exception("Usage could not be reported")
            await asyncio.sleep(_PERIOD_S)

    async def _exchange(self, wants_metrics: bool = False) -> Reply:
        async with self._exchanging:
            if self._counts and not self._batch:
                self._batch = Batch(next(self._batch_numbers), self._counts)
                self._counts = defaultdict(Counter)
            # This is not sent again after a failure: by then it has drained from the buckets.
            spent = self.rates.take_spent()
            metrics = self._new_metrics()
            statement = Statement(self._id, spent, self._batch, metrics, wants_metrics)
            reply = await self._ledger.exchange(statement)
            self._exchanged_at = time.monotonic()
            self.rates.add_spent_elsewhere(reply.spent_elsewhere)
            if reply.is_stored:
                self._batch = None
            if metrics is not None or not reply.knows_metrics:
                self._shared_metrics = metrics
            return reply

    def _new_metrics(self) -> list[Metric] | None:
        metrics = self._collect()
        return None if metrics == self._shared_metrics else metrics
