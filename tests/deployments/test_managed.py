"""An ingress's view of models that change, with a scripted manager and scripted replicas."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from serve_app.deployments import managed, ray_internals
from serve_app.deployments.follower import Follower
from serve_app.deployments.hosting import Catalog
from serve_app.deployments.tokenizer import TokenizerHandles
from serve_app.registry.admission import RetiredError
from serve_app.registry.revision import make_revision
from serve_app.types import Progress
from serve_app.weights.files import ModelFiles
from tests.support.loops import on_a_loop, settle
from tests.support.models import job, spec_for, tiny_model
from tests.support.revisions import ONE_MACHINE


class Pool:
    """Its answer says which key it has."""

    def __init__(self, spec, key):
        self._key = key

    async def generate(self, job, requeued, waited_s):
        yield Progress([self._key])

    async def close(self):
        pass


class Manager:
    def __init__(self):
        self.reports = []
        self._catalogs = asyncio.Queue()
        self.sync = SimpleNamespace(remote=self._sync)
        self.report = SimpleNamespace(remote=self.reports.append)
        self.follower = Follower(self, TokenizerHandles(Mock(), Mock()), is_on_loopback=True)

    async def _sync(self, report):
        self.reports.append(report)
        return await self._catalogs.get()

    async def publish(self, version, revision, **phases):
        applications = SimpleNamespace(handle=lambda revision: revision.key)
        self._catalogs.put_nowait(Catalog(version, [revision], phases, applications))
        if version == 1:
            await self.follower.start()
        await settle()

    async def ask(self, sent):
        """The task that gets the job's first report."""
        model = self.follower._models["m"]
        task = asyncio.ensure_future(anext(model.generate(sent, False)))
        await settle()
        return task


@pytest.fixture(autouse=True)
def no_handles(monkeypatch):
    monkeypatch.setattr(ray_internals, "with_large_messages", lambda handle: handle)
    monkeypatch.setattr(managed, "ReplicaPool", Pool)
    monkeypatch.setattr(managed, "watch_queue", lambda model, read: None)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model(folder)
    spec = spec_for(folder, name="m")
    return replace(make_revision(spec.config, spec, ONE_MACHINE.room), key="old")


@on_a_loop
async def test_a_job_asks_for_its_model_and_waits_until_that_is_open(old):
    manager = Manager()
    await manager.publish(1, old, old="asleep")
    waiting = await manager.ask(job([1]))
    assert manager.reports[-1].uses["old"].waited_s is not None
    assert (await manager.follower._models["m"].status())["queued"] == 1
    await manager.publish(2, old, old="open")
    assert waiting.result().tokens == ["old"]


@pytest.mark.parametrize(
    ("sent", "change", "is_handed_over"),
    [
        (job([1]), {}, True),
        (job([1]), {"tokenizer": ModelFiles("/another")}, False),
        (job([1]), {"chat_template": "{{ messages }}"}, False),
        (job([1], generated=[2]), {}, False),
        (job([1], task="embed"), {}, False),
    ],
)
@on_a_loop
async def test_a_waiting_job_goes_to_a_successor_only_if_its_tokens_suit_it(
    old, sent, change, is_handed_over
):
    manager = Manager()
    await manager.publish(1, old, old="closed")
    waiting = await manager.ask(sent)
    new = replace(old, key="new", spec=replace(old.spec, **change))
    await manager.publish(2, new, new="open")
    assert (manager.reports[-1].version, list(manager.reports[-1].uses)) == (2, ["new"])
    if is_handed_over:
        assert waiting.result().tokens == ["new"]
    else:
        assert isinstance(waiting.exception(), RetiredError)
