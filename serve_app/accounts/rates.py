"""Each key's requests and tokens a minute, as leaky buckets."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from serve_app.errors import RequestError
from serve_app.key_file import Key

Unit = Literal["requests", "tokens"]

RATE_HEADERS = [
    f"x-ratelimit-{figure}-{unit}"
    for unit in ("requests", "tokens")
    for figure in ("limit", "remaining", "reset")
]


class RateLimitError(RequestError):
    """The key has used up its requests or its tokens for now."""

    status = 429
    code = "rate_limit_exceeded"


class Rate(NamedTuple):
    """One limit of one key."""

    fingerprint: str
    unit: Unit
    per_minute: int


@dataclass
class _Bucket:
    """What has been spent. It drains by `per_minute` each minute, and may be filled past that."""

    per_minute: int
    drained_at: float
    level: float = 0.0

    def seconds_until(self, level: float) -> float:
        return max(0.0, self.level - level) * 60 / self.per_minute


class Rates:
    """The buckets at one ingress. What the other ingresses spend is poured in when it is heard."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: dict[tuple[str, Unit], _Bucket] = {}
        self._unshared: Counter[Rate] = Counter()

    def admit(self, key: Key) -> None:
        """Count a request, or raise RateLimitError."""
        self._check(_rates_of(key))
        if key.rpm:
            self._spend(Rate(key.fingerprint, "requests", key.rpm), 1)

    def check_tokens(self, key: Key) -> None:
        self._check([rate for rate in _rates_of(key) if rate.unit == "tokens"])

    def charge_tokens(self, key: Key, count: int) -> None:
        """It never refuses: an answer under way finishes, and later requests wait the longer."""
        if key.tpm:
            self._spend(Rate(key.fingerprint, "tokens", key.tpm), count)

    def headers(self, key: Key) -> dict[str, str]:
        """As OpenAI's API has them. A reset is the time until the whole limit is there again."""
        headers = {}
        for rate in _rates_of(key):
            bucket = self._bucket(rate)
            remaining = max(0, math.floor(rate.per_minute - bucket.level))
            headers[f"x-ratelimit-limit-{rate.unit}"] = str(rate.per_minute)
            headers[f"x-ratelimit-remaining-{rate.unit}"] = str(remaining)
            headers[f"x-ratelimit-reset-{rate.unit}"] = f"{math.ceil(bucket.seconds_until(0))}s"
        return headers

    def take_spent(self) -> Counter[Rate]:
        """What has been spent here since the last call, for the other ingresses."""
        spent = self._unshared
        self._unshared = Counter()
        return spent

    def add_spent_elsewhere(self, spent: Mapping[Rate, int]) -> None:
        for rate, amount in spent.items():
            self._bucket(rate).level += amount

    def _check(self, rates: list[Rate]) -> None:
        waits = {rate: self._bucket(rate).seconds_until(rate.per_minute - 1) for rate in rates}
        if not any(waits.values()):
            return
        rate = max(waits, key=waits.__getitem__)
        wait_s = math.ceil(waits[rate])
        error = RateLimitError(
            f"This API key is over its limit of {rate.per_minute} {rate.unit} a minute; "
            f"try again in {wait_s} s."
        )
        error.retry_after_s = wait_s
        raise error

    def _spend(self, rate: Rate, amount: int) -> None:
        self._bucket(rate).level += amount
        self._unshared[rate] += amount

    def _bucket(self, rate: Rate) -> _Bucket:
        """Drained up to now. What was spent under an earlier limit still counts."""
        now = self._clock()
        name = rate.fingerprint, rate.unit
        bucket = self._buckets.setdefault(name, _Bucket(rate.per_minute, now))
        bucket.level = max(0.0, bucket.level - (now - bucket.drained_at) * bucket.per_minute / 60)
        bucket.drained_at = now
        bucket.per_minute = rate.per_minute
        return bucket


def _rates_of(key: Key) -> list[Rate]:
    limits: dict[Unit, int | None] = {"requests": key.rpm, "tokens": key.tpm}
    return [Rate(key.fingerprint, unit, limit) for unit, limit in limits.items() if limit]
