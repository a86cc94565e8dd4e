import asyncio

import ollama
import pytest
import requests

from tests.support.stores import REPOSITORY, contents, local_store


@pytest.fixture
def server(serve_ollama, tiny_spec, tmp_path, monkeypatch):
    """With a hub on loopback, which has one model."""
    with local_store(tmp_path, monkeypatch) as hub, serve_ollama(tiny_spec) as server:
        hub.put(contents(tiny_spec.files.folder()))
        yield server


def names(server):
    return [model.model for model in server.ollama.list().models]


@pytest.mark.parametrize("name", [REPOSITORY, f"hf.co/{REPOSITORY}:latest"])
def test_pull_use_and_delete(server, name):
    assert server.ollama.pull(name).status == "success"
    assert names(server) == ["m:latest", name.removesuffix(":latest") + ":latest"]
    assert server.ollama.generate(name, "a", options={"num_predict": 2, "seed": 1}).eval_count == 2
    assert server.ollama.delete(name).status == "success"
    assert names(server) == ["m:latest"]
    with pytest.raises(ollama.ResponseError) as raised:
        server.ollama.delete(name)
    assert raised.value.status_code == 404


def test_a_pull_streams_its_progress(server, monkeypatch):
    async def put(entry, on_progress):
        entries.append(entry)
        await asyncio.to_thread(on_progress, 7, 10)

    entries = []
    monkeypatch.setattr(server.manager, "put", put)
    first, middle, last = server.ollama.pull("a/b", stream=True)
    assert (first.status, last.status) == ("pulling manifest", "success")
    assert (middle.completed, middle.total, middle.digest[:7]) == (7, 10, "sha256:")
    assert entries == [{"name": "a/b", "source": "a/b", "autoscaling": {"min_replicas": 0}}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "words"),
    [("llama3.2:1b", "Ollama's registry"), ("owner/other", "hub"), ("/srv/m", "model_folders")],
)
def test_a_pull_that_fails_says_why(server, name, words, stream):
    with pytest.raises(ollama.ResponseError, match=words):
        list(server.ollama.pull(name, stream=stream))
    assert names(server) == ["m:latest"]


def test_changes_need_an_admin_but_pulling_a_served_model_is_none(server):
    server.manager.is_on_loopback = False
    assert [part.status for part in server.ollama.pull("m:latest", stream=True)] == ["success"]
    for change, name in ((server.ollama.pull, REPOSITORY), (server.ollama.delete, "m")):
        with pytest.raises(ollama.ResponseError, match="admin"):
            change(name)
    assert names(server) == ["m:latest"]


def test_a_delete_without_a_name_deletes_nothing(server):
    assert requests.delete(f"{server.url}/api/delete", json={}, timeout=30).status_code == 400
    assert names(server) == ["m:latest"]
