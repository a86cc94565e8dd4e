"""Prometheus metrics. Ray exports them on each node, and an ingress keeps its own for /metrics."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import prometheus_client
from ray.serve import metrics as ray_metrics

from serve_app.accounts.exposition import FAST_PATH, PREFIX, REPLICA_GAUGES
from serve_app.types import ModelCard, RequestRecord

Read = Callable[[], Mapping[str, Any]]

_GAUGE_PERIOD_S = 2.0
_RAY_SAMPLE_PERIOD_S = 0.01  # Ray's histogram is too slow for every group of tokens of many streams
_REGISTRY = prometheus_client.CollectorRegistry()


class _Metric:
    """A counter or a histogram, twice: Ray's cannot be read back. `model` is the first label."""

    def __init__(
        self, name: str, description: str, *labels: str, buckets: list[float] | None = None
    ) -> None:
        self._name = name
        self._description = description
        self._labels: Any = ("model", *labels)  # Ray's annotations allow only one
        self._buckets = buckets
        arguments = PREFIX + name, description, self._labels
        self.own: Any = (
            prometheus_client.Histogram(*arguments, registry=_REGISTRY, buckets=buckets)
            if buckets
            else prometheus_client.Counter(*arguments, registry=_REGISTRY)
        )

    def inc(self, amount: int, *labels: str) -> None:
        self.own.labels(*labels).inc(amount)
        if amount:  # Ray refuses 0
            self._rays.inc(amount, dict(zip(self._labels, labels, strict=True)))

    def observe(self, value: float, model: str) -> None:
        self.own.labels(model).observe(value)
        self._rays.observe(value, {"model": model})

    @cached_property
    def _rays(self) -> Any:
        """Made late, since Ray labels it with the replica that it is made in."""
        arguments = f"tokenray_{self._name}", self._description
        if self._buckets:
            return ray_metrics.Histogram(*arguments, self._buckets, tag_keys=self._labels)
        return ray_metrics.Counter(*arguments, tag_keys=self._labels)


_REQUESTS = _Metric("requests", "Requests that have ended", "status")
_TOKENS = {
    name: _Metric(name, description, "key")
    for name, description in {
        "prompt_tokens": "Tokens in the prompts of requests that have ended",
        "cached_tokens": "Those of the prompt tokens that came from the prefix cache",
        "completion_tokens": "Tokens in the answers of requests that have ended",
    }.items()
}
_FAILOVERS = _Metric("failovers", "Answers that lost their replica")
_FIRST_TOKEN = _Metric(
    "time_to_first_token_seconds",
    "From a request's arrival to its first token",
    buckets=[0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600],
)
_BETWEEN_TOKENS = _Metric(
    "time_between_tokens_seconds",
    "The time since an answer's last group of tokens, over the tokens in this one",
    buckets=[0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.5, 5, 20],
)
_QUEUE_GAUGES = {
    "queued": "Jobs that wait at this ingress",
    "replicas": "Replicas that this ingress can send to",
}
_QUEUED = prometheus_client.Gauge(
    f"{PREFIX}queued", _QUEUE_GAUGES["queued"], ["model"], registry=_REGISTRY
)


def collect() -> list[prometheus_client.Metric]:
    """Those of this process."""
    return list(_REGISTRY.collect())


def start_at_zero(card: ModelCard) -> None:
    """Prometheus's `rate` misses the event with which a series appears."""
    _QUEUED.labels(card.name)
    _FAILOVERS.own.labels(card.name)
    _BETWEEN_TOKENS.own.labels(card.name)
    for name in (card.name, *card.adapters):
        _FIRST_TOKEN.own.labels(name)
        for status in ("200", "429", "500", "503"):
            _REQUESTS.own.labels(name, status)


def count_request(record: RequestRecord, status: int) -> None:
    """One that has ended."""
    model = record.model or "none"
    _REQUESTS.inc(1, model, str(status))
    if record.first_token_at:
        _FIRST_TOKEN.observe(record.first_token_at - record.arrived_at, model)
        for name, counter in _TOKENS.items():
            counter.inc(getattr(record, name), model, record.key or "none")


class StreamMetrics:
    """The metrics of one model's answers while they stream."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._between_tokens = _BETWEEN_TOKENS.own.labels(model)
        self._told_ray_at = 0.0

    def observe_tokens(self, count: int, after_s: float) -> None:
        now = time.monotonic()
        if now - self._told_ray_at < _RAY_SAMPLE_PERIOD_S:
            self._between_tokens.observe(after_s / count)
        else:
            self._told_ray_at = now
            _BETWEEN_TOKENS.observe(after_s / count, self._model)

    def count_failover(self) -> None:
        _FAILOVERS.inc(1, self._model)


def watch_queue(model: str, read: Read) -> asyncio.Task[None]:
    task = asyncio.create_task(_export_gauges(model, _QUEUE_GAUGES, read, {}))
    _QUEUED.labels(model).set_function(lambda: 0 if task.done() else read()["queued"])
    return task


def watch_replica(model: str, read: Read, fast_paths: Mapping[str, str]) -> asyncio.Task[None]:
    return asyncio.create_task(_export_gauges(model, REPLICA_GAUGES, read, fast_paths))


async def _export_gauges(
    model: str, descriptions: Mapping[str, str], read: Read, fast_paths: Mapping[str, str]
) -> None:
    gauges = {
        name: ray_metrics.Gauge(f"tokenray_{name}", description, tag_keys=("model",))
        for name, description in descriptions.items()
    }
    labels: Any = "model", "path"
    fast_path = ray_metrics.Gauge("tokenray_fast_path", FAST_PATH, tag_keys=labels)
    while True:  # Ray stops exporting a gauge that is not set again
        values = read()
        for name, gauge in gauges.items():
            gauge.set(values[name], {"model": model})
        for path, state in dict(fast_paths).items():
            fast_path.set(int(state == "on"), {"model": model, "path": path})
        await asyncio.sleep(_GAUGE_PERIOD_S)
