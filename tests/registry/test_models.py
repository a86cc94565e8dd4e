"""Changes, reloads and restarts, with real checkpoints' settings and a host that loads nothing."""

import asyncio
import json
import os
from contextlib import asynccontextmanager

import pytest

from serve_app.config import parse_config
from serve_app.errors import SetupError, UnknownModelError
from serve_app.planning.gpus import Cluster
from serve_app.registry import models as models_module
from serve_app.registry.models import Registry, State
from serve_app.registry.preparing import prepare, settle
from tests.support.loops import on_a_loop
from tests.support.models import adapt, tiny_model
from tests.support.revisions import ONE_MACHINE


class Host:
    def __init__(self):
        self.tried = []
        self.served = {}
        self.failing = set()

    @asynccontextmanager
    async def trial(self, revision, predecessor):
        self.tried.append(revision.name)
        await asyncio.sleep(0.01)
        if revision.name in self.failing:
            raise SetupError("it does not load")
        yield

    async def publish(self, state):
        self.served = dict(state.served)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_model(folder / "two")
    adapt(tiny_model(folder / "one"), folder / "tuned", r=2)
    return folder


@pytest.fixture
def server(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)

    class Server:
        file = tmp_path / "state/models.json"

        async def start(self, *entries, site=ONE_MACHINE, folders=(".",)):
            config = parse_config({"models": entries, "model_folders": folders})
            served = {
                entry.name: prepare(entry, settled, config, site, None)
                for entry, settled in zip(
                    config.models, settle(config.models, {}, site), strict=True
                )
            }
            self.host = Host()
            self.state = State({entry.name: entry for entry in config.models}, served)
            self.registry = Registry(self.state, config, site, self.file, self.host)
            await self.registry.restore()
            await self.host.publish(self.state)

        async def put(self, name, source="one", **more):
            return await self.registry.put(model(name, source, **more), lambda *_: None)

        async def reload(self, *entries):
            return await self.registry.reload(parse_config({"models": entries}).models)

        @property
        def sources(self):
            return {name: revision.entry.source for name, revision in self.host.served.items()}

        def key(self, name):
            return self.host.served[name].key

    return Server()


def model(name, source="one", **more):
    return {"name": name, "source": source, **more}


@on_a_loop
async def test_what_was_added_or_changed_survives_a_restart_with_the_same_keys(server):
    config = model("a"), model("b")
    await server.start(*config)
    await server.put("c", adapters={"tuned": "tuned"})
    await server.put("b", "two")
    await server.put("gone")
    await server.registry.remove("gone", files=False)
    keys = [server.key(name) for name in "abc"]
    await server.start(*config)
    assert server.sources == {"a": "one", "b": "two", "c": "one"}
    assert [server.key(name) for name in "abc"] == keys
    assert list(server.host.served["c"].spec.adapters) == ["tuned"]


@on_a_loop
async def test_a_file_of_the_first_format_is_read(server):
    server.file.parent.mkdir()
    server.file.write_text(
        '{"format": 1, "models": [{"entry": {"name": "b", "source": "two"}, "replaces": null}]}'
    )
    await server.start(model("a"))
    assert server.sources == {"a": "one", "b": "two"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [('{"format": 2}', "has format 2"), ('{"format": 1, "models": [3]}', "damaged"), ("{", "read")],
)
@on_a_loop
async def test_a_file_that_cannot_be_understood_stops_the_start(server, text, problem):
    server.file.parent.mkdir()
    server.file.write_text(text)
    with pytest.raises(SetupError, match=problem):
        await server.start(model("a"))


@on_a_loop
async def test_a_config_that_has_changed_since_wins_over_the_api(server):
    await server.start(model("a"))
    await server.put("a", "two")
    await server.start(model("a", max_batch=3))
    assert server.sources == {"a": "one"}


@on_a_loop
async def test_an_added_model_that_is_no_longer_allowed_is_kept_but_not_served(server):
    await server.start(model("a"))
    await server.put("b", "two")
    await server.start(model("a"), folders=[])
    assert (list(server.sources), "model_folders" in server.state.faults["b"]) == (["a"], True)
    assert (await server.reload(model("a")))["added"] == []
    await server.registry.remove("b", files=False)
    assert json.loads(server.file.read_text()) == {"format": 1, "models": []}


@on_a_loop
async def test_a_change_that_fails_or_cannot_be_kept_changes_nothing(server):
    await server.start(model("a"))
    server.host.failing.add("a")
    with pytest.raises(SetupError, match="it does not load"):
        await server.put("a", "two")
    assert not server.file.exists()
    server.file.parent.write_text("a file, where a folder should be")
    with pytest.raises(SetupError, match="cannot write the state_file"):
        await server.put("b")
    assert (server.sources, list(server.state.served)) == ({"a": "one"}, ["a"])


@on_a_loop
async def test_of_two_changes_at_once_only_one_gets_a_name(server):
    await server.start(model("a"))
    both = server.put("b", adapters={"c": "tuned"}), server.put("c")
    outcomes = await asyncio.gather(*both, return_exceptions=True)
    [error] = [outcome for outcome in outcomes if isinstance(outcome, SetupError)]
    assert ("2 models are named 'c'" in str(error), len(server.sources)) == (True, 2)


@pytest.mark.parametrize(("runner", "keeps_replicas"), [("fused", True), ("paged", False)])
@on_a_loop
async def test_an_adapter_comes_and_goes(server, runner, keeps_replicas):
    await server.start(model("a", runner=runner))
    key = server.key("a")
    await server.put("a", runner=runner, adapters={"tuned": "tuned"})
    assert (server.key("a") == key) is keeps_replicas
    await server.registry.remove("tuned", files=False)
    assert (server.key("a"), server.host.served["a"].adapters) == (key, {})
    with pytest.raises(UnknownModelError):
        await server.registry.remove("tuned", files=False)


@on_a_loop
async def test_a_folder_that_was_written_again_is_another_revision(server, folder):
    await server.start(model("a"))
    first = await server.put("b", "two", adapters={"tuned": "tuned"})
    os.utime(folder / "tuned/adapter_model.safetensors", (1, 1))
    second = await server.put("b", "two", adapters={"tuned": "tuned"})
    assert (second.key, second.adapter_ids != first.adapter_ids) == (first.key, True)
    os.utime(folder / "two/model.safetensors", (1, 1))
    assert (await server.put("b", "two")).key != first.key


@on_a_loop
async def test_a_reload_touches_only_what_differs(server):
    await server.start(model("same"), model("changed"), model("removed"), model("failing"))
    await server.put("api")
    server.host.tried.clear()
    server.host.failing.add("failing")
    outcome = await server.reload(
        model("new"), model("same", max_batch=32), model("changed", "two"), model("failing", "two")
    )
    assert outcome == {
        "added": ["new"],
        "changed": ["changed"],
        "removed": ["removed"],
        "failed": {"failing": "it does not load"},
    }
    assert server.host.tried == ["new", "changed", "failing"]
    want = {"new": "one", "same": "one", "changed": "two", "failing": "one", "api": "one"}
    assert list(server.sources.items()) == list(want.items())


@on_a_loop
async def test_one_planner_sees_every_share_and_changes_none_that_is_settled(server):
    two_gpus = ONE_MACHINE._replace(cluster=Cluster(2, 2))
    await server.start(model("a"), site=two_gpus)
    key = server.key("a")
    assert (await server.put("b")).need.gpus == 1
    with pytest.raises(SetupError, match="GPUs together"):
        await server.put("c", gpu=0.5)
    await server.put("a", adapters={"tuned": "tuned"})
    assert server.key("a") == key


@on_a_loop
async def test_files_that_another_model_uses_are_not_removed(server, folder, monkeypatch):
    removed = []
    monkeypatch.setattr(models_module, "remove_files", lambda files: removed.append(files.source))
    await server.start(model("a"), model("b", adapters={"tuned": "tuned"}), model("c", "two"))
    await server.registry.remove("c", files=False)
    await server.registry.remove("b", files=True)
    assert removed == [str(folder / "tuned")]
