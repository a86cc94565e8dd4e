"""Prometheus metrics. Ray exports them, with `ray_` before each name."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from ray.serve.metrics import Counter, Gauge, Histogram

from serve_app.types import RequestRecord

_GAUGE_PERIOD_S = 2.0
_FIRST_TOKEN_S = [0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600]
_BETWEEN_TOKENS_S = [0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.5, 5, 20]


class IngressMetrics:
    """The counters and histograms of requests that have ended."""

    def __init__(self) -> None:
        self._requests = _metric(Counter, "requests", "Requests that have ended", "status")
        self._tokens = {
            name: _metric(Counter, name, description, "key")
            for name, description in {
                "prompt_tokens": "Tokens in the prompts of requests that have ended",
                "cached_tokens": "Those of the prompt tokens that came from the prefix cache",
                "completion_tokens": "Tokens in the answers of requests that have ended",
            }.items()
        }
        self._first_token = _metric(
            Histogram,
            "time_to_first_token_seconds",
            "From a request's arrival to its first token",
            boundaries=_FIRST_TOKEN_S,
        )

    def finished(self, record: RequestRecord, status: int) -> None:
        model = {"model": record.model or "none"}
        self._requests.inc(1, model | {"status": str(status)})
        for name, counter in self._tokens.items():
            if count := getattr(record, name):
                counter.inc(count, model | {"key": record.key or "none"})
        if record.first_token_at:
            self._first_token.observe(record.first_token_at - record.arrived_at, model)


class StreamMetrics:
    """The metrics of one model's answers while they stream."""

    def __init__(self, model: str) -> None:
        self._labels = {"model": model}
        self._failovers = _metric(Counter, "failovers", "Answers that lost their replica")
        self._between_tokens = _metric(
            Histogram,
            "time_between_tokens_seconds",
            "The time since an answer's last group of tokens, over the tokens in this one",
            boundaries=_BETWEEN_TOKENS_S,
        )

    def observe_tokens(self, count: int, after_s: float) -> None:
        self._between_tokens.observe(after_s / count, dict(self._labels))

    def count_failover(self) -> None:
        self._failovers.inc(1, dict(self._labels))


def watch_queue(model: str, read: Callable[[], Mapping[str, Any]]) -> asyncio.Task[None]:
    gauges = {
        "queued": "Jobs that wait at this ingress",
        "replicas": "Replicas that this ingress can send to",
    }
    return _export_gauges(model, gauges, read)


def watch_replica(model: str, read: Callable[[], Mapping[str, Any]]) -> asyncio.Task[None]:
    gauges = {
        "running": "Sequences in this replica's batch",
        "waiting": "Sequences that this replica has accepted, and has no KV blocks for yet",
        "kv_blocks_held": "KV blocks that running sequences hold",
        "kv_blocks": "KV blocks in this replica's cache",
    }
    return _export_gauges(model, gauges, read)


def _export_gauges(
    model: str, descriptions: Mapping[str, str], read: Callable[[], Mapping[str, Any]]
) -> asyncio.Task[None]:
    gauges = {name: _metric(Gauge, name, text) for name, text in descriptions.items()}

    async def keep_setting() -> None:
        while True:  # Ray stops exporting a gauge that is not set again
            values = read()
            for name, gauge in gauges.items():
                gauge.set(values[name], {"model": model})
            await asyncio.sleep(_GAUGE_PERIOD_S)

    return asyncio.create_task(keep_setting())


def _metric(kind: type, name: str, description: str, *labels: str, **more: Any) -> Any:
    return kind(f"tokenray_{name}", description, tag_keys=("model", *labels), **more)
