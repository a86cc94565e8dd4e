"""Requests and tokens by day, key and model, and the SQLite file that keeps them."""

import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from serve_app.errors import UnavailableError

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")

_IN_MEMORY = ":memory:"
_TABLES = """
CREATE TABLE IF NOT EXISTS usage (
    day TEXT, key TEXT, model TEXT,
    requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER,
    PRIMARY KEY (day, key, model)
);
CREATE TABLE IF NOT EXISTS names (key TEXT PRIMARY KEY, name TEXT);
CREATE TABLE IF NOT EXISTS batches (ingress TEXT PRIMARY KEY, number INTEGER);
"""
_NOTE_BATCH = """
INSERT INTO batches VALUES (?, ?)
ON CONFLICT (ingress) DO UPDATE SET number = excluded.number WHERE excluded.number > number
"""
_ADD = f"""
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (day, key, model)
DO UPDATE SET {", ".join(f"{count} = {count} + excluded.{count}" for count in COUNTS)}
"""
_TOTALS = f"""
SELECT key, name, model, {", ".join(f"SUM({count}) AS {count}" for count in COUNTS)}
FROM usage JOIN names USING (key) WHERE day BETWEEN ? AND ?
GROUP BY key, model ORDER BY name, key, model
"""


class Account(NamedTuple):
    """What a request is counted under."""

    day: str  # in UTC
    key: str  # its fingerprint
    name: str
    model: str


class Batch(NamedTuple):
    """Usage that an ingress sends again and again, until it hears that it is stored."""

    number: int  # it grows with each of that ingress's batches
    counts: Mapping[Account, Counter[str]]


class UsageStore:
    """Its methods block, and raise UnavailableError if the file cannot be used."""

    def __init__(self, path: str = _IN_MEMORY) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def add(self, ingress: str, batch: Batch) -> None:
        """A batch that comes twice counts once."""
        with self._transaction() as database:
            if not database.execute(_NOTE_BATCH, (ingress, batch.number)).rowcount:
                return
            for (day, key, name, model), counts in batch.counts.items():
                database.execute(_ADD, (day, key, model, *(counts[count] for count in COUNTS)))
                database.execute("REPLACE INTO names VALUES (?, ?)", (key, name))

    def totals(self, since: date, until: date) -> list[dict[str, Any]]:
        """By key and model, with both days included. A key has the name of its last use."""
        with self._transaction() as database:
            return list(map(dict, database.execute(_TOTALS, (str(since), str(until)))))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                with self._connection:
                    yield self._connection
            except (sqlite3.Error, OSError) as error:
                self._connection = None  # the operator may replace the file
                raise UnavailableError(f"Usage cannot be kept in {self._path}: {error}.") from None

    def _connect(self) -> sqlite3.Connection:
        if self._path != _IN_MEMORY:
            Path(self._path).parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self._path, check_same_thread=False)
        connection.row_factory = sqlite3.Row
        connection.executescript(_TABLES)
        return connection
