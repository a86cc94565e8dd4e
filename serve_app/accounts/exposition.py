"""The text of GET /metrics: each ingress's own metrics, and gauges of the models' replicas."""

from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, cast

from prometheus_client import CollectorRegistry, Metric, generate_latest

PREFIX = "ray_tokenray_"  # as on Ray's own metrics ports
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
FAST_PATH = "1 if this replica uses that tuned path, and 0 if not"
REPLICA_GAUGES = {
    "running": "Sequences in this replica's batch",
    "waiting": "Sequences that this replica has accepted, and that wait for KV blocks or a slot",
    "kv_blocks_held": "KV blocks that running sequences hold",
    "kv_blocks": "KV blocks in this replica's cache",
}


def exposition(
    by_ingress: Mapping[str, list[Metric]],
    status: Mapping[str, Mapping[str, Any]],
    allowed: Collection[str] | None,
) -> bytes:
    """`status` is that of /status, by model. Models that are not `allowed` are left out."""
    merged: dict[str, Metric] = {}
    for ingress, metrics in by_ingress.items():
        for metric in metrics:
            if metric.name not in merged:
                merged[metric.name] = Metric(metric.name, metric.documentation, metric.type)
            for sample in metric.samples:
                is_shown = allowed is None or sample.labels["model"] in allowed
                if is_shown and not sample.name.endswith("_created"):
                    labels = sample.labels | {"replica": ingress}
                    merged[metric.name].add_sample(sample.name, labels, sample.value)
    families = [*merged.values(), *_gauges(status)]
    return generate_latest(cast(CollectorRegistry, SimpleNamespace(collect=lambda: families)))


def _gauges(status: Mapping[str, Mapping[str, Any]]) -> Iterator[Metric]:
    count = Metric(f"{PREFIX}replicas", "Replicas that are serving", "gauge")
    for model, report in status.items():
        count.add_sample(count.name, {"model": model}, len(report["replicas"]))
    yield count
    for name, description in REPLICA_GAUGES.items():
        gauge = Metric(PREFIX + name, description, "gauge")
        for model, report in status.items():
            for replica in report["replicas"]:
                labels = {"model": model, "replica": replica["id"]}
                gauge.add_sample(gauge.name, labels, replica[name])
        yield gauge
    paths = Metric(f"{PREFIX}fast_path", FAST_PATH, "gauge")
    for model, report in status.items():
        for replica in report["replicas"]:
            for path, state in replica.get("fast_paths", {}).items():
                labels = {"model": model, "replica": replica["id"], "path": path}
                paths.add_sample(paths.name, labels, state == "on")
    yield paths
