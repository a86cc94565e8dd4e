"""The /admin routes and their commands, before the real registry and real engines."""

import importlib.metadata
import json
from pathlib import Path

import pytest
import requests

from serve_app.types import RequestRecord
from tests.support.cli import refusal, rows, run
from tests.support.local import Scripted, serving

ROUTES = [
    ("GET", "/admin/models"),
    ("PUT", "/admin/models/x"),
    ("DELETE", "/admin/models/m"),
    ("POST", "/admin/reload"),
]


@pytest.fixture
def source(tiny_spec):
    return tiny_spec.files.source


@pytest.fixture
def server(tiny_spec, source):
    with serving(tiny_spec, Scripted(tiny_spec), model_folders=[source]) as server:
        yield server


def statuses(server, headers):
    return {
        requests.request(method, server.url + path, headers=headers, timeout=60).status_code
        for method, path in ROUTES
    }


def can_list(server, headers):
    return requests.get(f"{server.url}/admin/models", headers=headers, timeout=60).ok


def names(server):
    return [model["id"] for model in server.get("/v1/models").json()["data"]]


def test_with_keys_only_an_admins_passes(tiny_spec, tmp_path):
    (tmp_path / "keys").write_text("user\nboss admin\n")
    with serving(tiny_spec, Scripted(tiny_spec), api_keys_file=str(tmp_path / "keys")) as server:
        assert statuses(server, {}) == {401}
        assert statuses(server, {"x-api-key": "user"}) == {403}
        server.manager.is_on_loopback = False
        assert can_list(server, {"x-api-key": "boss", "Host": "llm.example"})


def test_without_keys_only_loopback_does(server):
    for headers in [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.example"},
        {"Host": "["},
        {"Origin": "https://page.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ]:
        assert statuses(server, headers) == {403}, headers
    for headers in [{}, {"Host": "localhost"}, {"Host": "[::1]:80"}, {"Origin": server.url}]:
        assert can_list(server, headers), headers
    server.manager.is_on_loopback = False
    assert statuses(server, {}) == {403}


def test_bad_entries_are_refused_with_the_reason(server, source):
    for entry, status, reason in [
        ({}, 400, "source: Field required"),
        ({"source": source, "thread": 1}, 400, "did you mean 'threads'"),
        ({"source": source, "adapters": {"m": source}}, 400, "2 models are named 'm'"),
        ({"source": source, "autoscaling": {"min_replicas": -1}}, 400, "min_replicas"),
        ({"source": source, "gpu": 1}, 400, "no node has more than 0 GPUs"),
        ({"source": f"{source}/absent"}, 400, "there is no folder"),
        ({"source": str(Path(source).parent)}, 403, "model_folders"),
        ({"source": source, "trust_remote_code": True}, 403, "trust_remote_code"),
    ]:
        reply = server.put_model("x", **entry)
        assert (reply.status_code, reason in reply.json()["error"]["message"]) == (status, True)
    other_name = requests.put(f"{server.url}/admin/models/x", json={"name": "y"}, timeout=60)
    assert other_name.json()["error"]["param"] == "name"
    assert names(server) == ["m"]


@pytest.mark.parametrize("name", ["owner/a b?#%2F", "..", "Zoë"])
def test_the_commands_add_list_and_remove_under_any_name(server, source, name):
    url = "--url", server.url
    added = run("pull", source, "--name", name, "--set", "max_context=99", *url)
    assert added.stdout == f"{name} is ready, on cpu\n"
    assert server.post("/v1/completions", {"model": name, "prompt": "a", "max_tokens": 1}).ok
    assert [(row[0], row[-1]) for row in rows(run("list", *url))] == [
        ("m", "config"),
        (name, "api"),
    ]

    run("pull", source, "--name", name, *url)
    entry = json.loads(run("list", "--json", *url).stdout)["models"][1]["entry"]
    assert (entry["max_context"], entry["autoscaling"]) == (99, {"min_replicas": 0})

    assert run("remove", name, "--files", *url).stdout == f"{name} is removed\n"
    assert (names(server), Path(source, "model.safetensors").exists()) == (["m"], True)
    assert "does not exist" in refusal("remove", name, *url)


def test_the_commands_name_their_mistakes(server, source):
    url = "--url", server.url
    assert "is not KEY=VALUE" in refusal("add", source, "--set", "threads", *url)
    assert "has no model 'x'" in refusal("add", source, "--adapter-of", "x", *url)
    assert "model_folders" in refusal("add", "/", *url)
    assert "no revision '2024-01-01'" in refusal(
        "add", source, "--set", "revision=2024-01-01", *url
    )


def test_a_request_keeps_the_models_that_it_began_with(server):
    begun = server.manager.service.for_request(RequestRecord("id"))
    assert requests.delete(f"{server.url}/admin/models/m", timeout=60).ok
    assert (names(server), begun.card("m").name) == ([], "m")
    assert "no model" in server.post("/v1/completions", {"prompt": "a"}).json()["error"]["message"]


def test_the_version():
    assert run("--version").stdout == f"tokenray {importlib.metadata.version('tokenray')}\n"
