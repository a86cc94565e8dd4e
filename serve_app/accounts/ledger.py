"""The manager's side: it stores usage, and tells each ingress what the others have counted."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

from cachetools import TTLCache
from prometheus_client import Metric

from serve_app.accounts.rates import Rate
from serve_app.accounts.usage import Batch, UsageStore
from serve_app.errors import UnavailableError

HEARTBEAT_S = 10.0  # even an idle ingress sends a statement this often
_GONE_S = 3 * HEARTBEAT_S
_MAX_INGRESSES = 4096


class Statement(NamedTuple):
    """What an ingress sends."""

    ingress: str
    spent: Counter[Rate]  # since its last statement
    batch: Batch | None
    metrics: list[Metric] | None  # None if they have not changed
    wants_metrics: bool = False


class Reply(NamedTuple):
    spent_elsewhere: Counter[Rate]  # since the last reply
    is_stored: bool  # the statement's batch
    knows_metrics: bool  # a ledger that has restarted does not
    metrics: dict[str, list[Metric]]  # by ingress, if they were wanted


@dataclass
class _Ingress:
    unheard: Counter[Rate] = field(default_factory=Counter)  # what the others have spent
    metrics: list[Metric] | None = None


class Ledger:
    """What all ingresses have counted. Only the usage outlasts it."""

    def __init__(self, store: UsageStore) -> None:
        self._store = store
        self._ingresses: TTLCache[str, _Ingress] = TTLCache(_MAX_INGRESSES, _GONE_S)
        self._is_failing = False

    async def exchange(self, statement: Statement) -> Reply:
        sender = self._ingresses.get(statement.ingress) or _Ingress()
        self._ingresses[statement.ingress] = sender  # which renews it
        if statement.metrics is not None:
            sender.metrics = statement.metrics
        ingresses = dict(self._ingresses)
        for other in ingresses.values():
            if other is not sender:
                other.unheard += statement.spent
        is_stored = not statement.batch or await self._add(statement.ingress, statement.batch)
        unheard = sender.unheard
        sender.unheard = Counter()
        wanted = ingresses if statement.wants_metrics else {}
        metrics = {name: ingress.metrics or [] for name, ingress in wanted.items()}
        return Reply(unheard, is_stored, sender.metrics is not None, metrics)

    async def usage(self, since: date, until: date) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self._store.totals, since, until)

    async def _add(self, ingress: str, batch: Batch) -> bool:
        try:
            await asyncio.to_thread(self._store.add, ingress, batch)
        except UnavailableError as error:
            if not self._is_failing:
                logging.getLogger("ray.serve").error("tokenray: %s It waits in memory.", error)
            self._is_failing = True
            return False
        self._is_failing = False
        return True
