import itertools
from types import SimpleNamespace

import pytest
from ray.exceptions import GetTimeoutError

from serve_app.deployments import ray_internals
from serve_app.launcher import draining

LIMIT_S = 60


@pytest.fixture
def server(monkeypatch):
    """One open request, and one replica with one job. Time passes only while the drain sleeps."""
    server = SimpleNamespace(now=0, open=itertools.repeat(1), state="RUNNING", jobs=1)

    def sleep(seconds):
        server.now += seconds

    def serve_details():
        deployments = {
            "ingress": {"replicas": [{"actor_name": "ingress", "state": "RUNNING"}]},
            "model": {"replicas": [{"actor_name": "model", "state": server.state}]},
        }
        return {"applications": {"app": {"deployments": deployments}}}

    def count_ongoing_requests(actor_names, timeout_s):
        if server.jobs is None:
            raise GetTimeoutError
        return sum({"ingress": 1, "model": server.jobs}[name] for name in actor_names)

    monkeypatch.setattr(
        draining, "time", SimpleNamespace(monotonic=lambda: server.now, sleep=sleep)
    )
    monkeypatch.setattr(draining, "drain_proxies", lambda timeout_s: next(server.open))
    monkeypatch.setattr(ray_internals, "serve_details", serve_details)
    monkeypatch.setattr(ray_internals, "count_ongoing_requests", count_ongoing_requests)
    return server


def test_the_drain_ends_with_the_last_request(server):
    server.open = iter([2] * 100 + [1, 0])
    assert draining.wait_for_open_requests(LIMIT_S) is True
    assert list(server.open) == []


def test_an_idle_socket_does_not_hold_the_drain_up(server):
    server.jobs = 0
    assert draining.wait_for_open_requests(LIMIT_S) is True


@pytest.mark.parametrize(
    ("state", "jobs"),
    [("RUNNING", 1), ("STARTING", 0), ("RUNNING", None)],
    ids=["busy", "loading", "frozen"],
)
def test_the_drain_waits_for_a_replica_until_its_limit(server, state, jobs):
    server.state = state
    server.jobs = jobs
    assert draining.wait_for_open_requests(LIMIT_S) is False
    assert round(server.now) == LIMIT_S
