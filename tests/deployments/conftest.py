import pytest
import ray

from serve_app.deployments import ray_internals
from tests.support.fake_serve import FakeServe


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    """Many of Ray's functions would start it unasked."""
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("this test would start Ray"))


@pytest.fixture
def serve(monkeypatch):
    fake = FakeServe()
    for name in ("serve_details", "replica_stats", "kill_replica"):
        monkeypatch.setattr(ray_internals, name, getattr(fake, name))
    return fake
