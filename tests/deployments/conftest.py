import pytest
import ray

from serve_app.deployments import bundling, ray_internals
from serve_app.routing.bundles import Bundler, deliver
from tests.support.fake_serve import FakeServe


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    """Many of Ray's functions would start it unasked."""
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("this test would start Ray"))


@pytest.fixture(autouse=True)
def bundles(monkeypatch):
    """Those that have been sent. They arrive in this process."""
    sent = []

    async def call(bundle):
        sent.append(bundle)
        deliver(bundle)

    bundler = Bundler(call)
    monkeypatch.setattr(bundling, "_own_name", lambda: "here")
    monkeypatch.setattr(bundling, "_bundler", lambda actor_name: bundler)
    return sent


@pytest.fixture
def serve(monkeypatch):
    fake = FakeServe()
    for name in ("serve_details", "replica_stats", "kill_replica"):
        monkeypatch.setattr(ray_internals, name, getattr(fake, name))
    return fake
