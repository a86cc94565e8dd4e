import asyncio
import threading

import pytest
from ray.exceptions import RayActorError

from serve_app.deployments import ray_internals, status
from serve_app.deployments.status import DeploymentMonitor, failure_line
from tests.support.loops import on_a_loop

TRACEBACK = """The deployment failed to start 2 times in a row.
Traceback (most recent call last):
serve_app.errors.SetupError: model 'm': model.safetensors is damaged

RuntimeError: the constructor failed
"""
CAUSE = "model 'm': model.safetensors is damaged"


@pytest.fixture
def monitor(serve):
    return DeploymentMonitor("app", "model")


@pytest.mark.parametrize(
    ("states", "details", "state", "wait_reason"),
    [
        ([], {"wanted": 0}, "asleep", "no node has had room to start one"),
        (["STARTING"], {}, "loading", "no node has had room to start one"),
        (["STARTING"], {"pid": 7}, "loading", "it is still loading"),
        (["STOPPING"], {"status": "UNHEALTHY", "message": "died"}, "loading", "no node"),
        (["STARTING", "RUNNING"], {}, "ready", "all of them are still busy"),
        (["PENDING_MIGRATION"], {}, "ready", "all of them are still busy"),
        ([], {"status": "DEPLOY_FAILED", "message": "no luck"}, "failed", "no luck"),
        ([], {"status": "UNHEALTHY", "message": TRACEBACK}, "failed", CAUSE),
    ],
)
@on_a_loop
async def test_rays_states_become_ours(serve, monitor, states, details, state, wait_reason):
    serve.deploy(*states, **details)
    snapshot = await monitor.fetch()
    assert snapshot.state == state
    assert snapshot.wait_reason.startswith(wait_reason)
    assert snapshot.error == (wait_reason if state == "failed" else None)


@on_a_loop
async def test_a_deployment_that_is_gone_has_failed(serve, monitor):
    serve.applications = {}
    snapshot = await monitor.fetch()
    assert (snapshot.state, snapshot.error) == ("failed", "it has been removed from the config")


@on_a_loop
async def test_status_lists_the_replicas_that_serve_beside_one_that_cannot_start(serve, monitor):
    serve.deploy(
        "RUNNING", "STARTING", "PENDING_MIGRATION", "STOPPING", wanted=3, message=TRACEBACK
    )
    assert await monitor.status() == {
        "state": "ready",
        "error": CAUSE,
        "wait_reason": "all of them are still busy",
        "replicas": [{"id": "r0"}, {"id": "r2"}],
        "replicas_wanted": 3,
    }


@pytest.mark.parametrize("error", [ValueError(), RayActorError(), TimeoutError()], ids=repr)
@on_a_loop
async def test_a_replica_that_does_not_answer_is_left_out(serve, monitor, error):
    serve.deploy("RUNNING", "RUNNING")
    serve.stats["r0"] = error
    entry = await monitor.status()
    assert (entry["state"], entry["replicas"]) == ("ready", [{"id": "r1"}])
    serve.stats["r1"] = error
    entry = await monitor.status()
    assert (entry["state"], entry["replicas"]) == ("loading", [])


@on_a_loop
async def test_waiting_jobs_share_a_snapshot_until_it_is_old(serve, monitor, monkeypatch):
    monkeypatch.setattr(status, "_JOBS_PATIENCE_S", 60)
    monkeypatch.setattr(status, "_MAX_AGE_S", 3600)
    await asyncio.gather(*(monitor.recent() for _ in range(50)))
    serve.deploy("RUNNING")
    assert ((await monitor.recent()).state, serve.controller_calls) == ("loading", 1)
    monkeypatch.setattr(status, "_MAX_AGE_S", -1)
    assert ((await monitor.recent()).state, serve.controller_calls) == ("ready", 2)


@on_a_loop
async def test_a_dead_controller_fails_no_job(serve, monitor):
    serve.controller_error = RayActorError()
    snapshot = await monitor.recent()
    assert (snapshot.state, snapshot.wait_reason) == ("unknown", "Ray's controller does not answer")


@pytest.fixture
def frozen_calls(serve, monkeypatch):
    """The controller is frozen. This lists the calls that have reached it."""
    thawed = threading.Event()
    calls = []

    def details():
        calls.append(threading.current_thread())
        thawed.wait(60)

    monkeypatch.setattr(ray_internals, "serve_details", details)
    yield calls
    thawed.set()


@on_a_loop
async def test_a_frozen_controller_holds_up_no_job_and_is_asked_once(
    frozen_calls, monitor, monkeypatch
):
    monkeypatch.setattr(status, "_JOBS_PATIENCE_S", 0.01)
    monkeypatch.setattr(status, "_MAX_AGE_S", -1)
    reasons = [(await monitor.recent()).wait_reason for _ in range(3)]
    assert reasons == ["Ray's controller does not answer"] * 3
    assert len(frozen_calls) <= 1


@on_a_loop
async def test_status_cannot_tell_with_a_frozen_controller_and_holds_no_shared_thread(
    frozen_calls, monitor, monkeypatch
):
    monkeypatch.setattr(status, "_CONTROLLER_TIMEOUT_S", 0.05)
    for entry in await asyncio.gather(*(monitor.status() for _ in range(100))):
        assert (entry["state"], entry["error"]) == ("unknown", "Ray's controller does not answer")
    assert await asyncio.wait_for(asyncio.to_thread(len, "a large body"), 30) == 12
    assert len(frozen_calls) <= 2


@pytest.mark.parametrize(
    ("message", "line"),
    [(TRACEBACK, CAUSE), ("first\n  last  \n\n", "last"), (" \n", "Ray gave no reason")],
)
def test_the_cause_is_picked_from_rays_message(message, line):
    assert failure_line(message) == line
