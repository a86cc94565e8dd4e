"""Keys' rates, models and usage, on every protocol."""

import hashlib
import itertools
import json
from dataclasses import replace

import anthropic
import ollama
import openai
import pytest
import requests

from serve_app.types import Progress
from tests.support.cli import refusal, rows, run
from tests.support.local import Scripted, serving
from tests.support.models import spec_for
from tests.support.server import wait_for
from tests.support.sockets import textgen

MESSAGES = [{"role": "user", "content": "hi"}]
ASK = {"model": "m", "messages": MESSAGES, "max_tokens": 9}
POSTS = {
    "/v1/chat/completions": ASK,
    "/v1/completions": {"model": "m", "prompt": "a"},
    "/v1/responses": {"model": "m", "input": "a"},
    "/v1/messages": ASK,
    "/v1/messages/count_tokens": {"model": "m", "messages": MESSAGES},
    "/v1/embeddings": {"model": "m", "input": "a"},
    "/v2/embed": {"model": "m", "texts": ["a"], "input_type": "search_query"},
    "/rerank": {"model": "m", "query": "a", "documents": ["a"]},
    "/tokenize": {"model": "m", "prompt": "a"},
    "/detokenize": {"model": "m", "tokens": [5]},
    "/api/show": {"model": "m:latest"},
    "/api/chat": {"model": "m:latest", "messages": MESSAGES},
    "/api/generate": {"model": "m"},
    "/api/embed": {"model": "m", "input": "a"},
    "/api/pull": {"model": "m"},
}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def running(tiny_spec, tmp_path_factory):
    file = tmp_path_factory.mktemp("teams") / "keys.txt"
    file.write_text("boss admin\n")
    others = [spec_for(tiny_spec.files.source, name="free")]
    others.append(spec_for(tiny_spec.files.source, name="vectors", task="embed"))
    with serving(tiny_spec, Scripted(tiny_spec), *others, api_keys_file=str(file)) as server:
        server.keys_file = file
        yield server


@pytest.fixture
def server(running):
    running.take_finished()
    running.model.script[:] = ["ab"] * 20
    return running


def new_key(server, settings):
    key = f"key-{next(_numbers)}"
    with server.keys_file.open("a") as file:
        file.write(f"{key} {settings}\n")
    return key


def call(server, key, path, body=None):
    method = "POST" if body else "GET"
    return requests.request(method, server.url + path, json=body, headers={"x-api-key": key})


def test_a_key_over_its_requests_gets_429_in_every_protocol(server):
    key = new_key(server, "rpm=2")
    replies = [call(server, key, "/v1/messages", ASK | {"stream": it}) for it in (True, False)]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["1", "0"]
    for path, body in POSTS.items():
        reply = call(server, key, path, body)
        assert (reply.status_code, reply.headers["x-ratelimit-limit-requests"]) == (429, "2"), path
        assert 0 < int(reply.headers["Retry-After"]) <= 30 and "2 requests a minute" in reply.text
    with pytest.raises(openai.RateLimitError):
        server.client.with_options(api_key=key).chat.completions.create(**ASK)
    with pytest.raises(anthropic.RateLimitError):
        server.anthropic.with_options(api_key=key).messages.create(**ASK)
    with server.socket(f"/api/v1/stream?api_key={key}") as socket:
        assert "2 requests a minute" in textgen(socket, "a")[1]
    assert b"2 requests a minute" in server.jina({"message": MESSAGES}, **{"x-api-key": key})
    for path in ("/status", "/v1/models", "/metrics"):
        assert call(server, key, path).ok
    assert not [
        name for name in call(server, "boss", "/v1/messages", ASK).headers if "rate" in name
    ]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"model": "free", "prompt": ["abc", "de"], "n": 2, "max_tokens": 9}),
        ("/v1/embeddings", {"model": "vectors", "input": ["abcdefghijklmnop", "qrstuvwxyz" * 2]}),
    ],
)
def test_a_key_is_charged_the_tokens_of_its_reply_and_an_answer_is_never_cut(server, path, body):
    key = new_key(server, "tpm=1")
    tokens = call(server, key, path, body).json()["usage"]["total_tokens"]
    refused = call(server, key, path, body)
    assert refused.status_code == 429 and refused.headers["x-ratelimit-remaining-tokens"] == "0"
    assert 60 * (tokens - 1) < int(refused.headers["Retry-After"]) <= 60 * tokens


def test_a_prompt_is_charged_before_its_first_token(server):
    key = new_key(server, "tpm=5")
    server.model.script[:], jobs = ["", ...], len(server.model.jobs)
    with server.send_unread("/v1/messages", {"x-api-key": key}, **ASK):
        wait_for(lambda: len(server.model.jobs) > jobs)
        assert call(server, key, "/v1/messages", ASK).status_code == 429


def test_a_model_that_a_key_may_not_use_is_403_and_unlisted(server):
    key = new_key(server, "models=free,absent")
    for path, body in POSTS.items():
        assert call(server, key, path, body).status_code == 403, path
    for path in ("/v1/models/m", "/tokenizer_info?model=m", "/v1/models/never-served"):
        assert call(server, key, path).status_code == 403, path
    assert call(server, key, "/v1/models/absent").json()["error"]["message"].endswith("has: free.")
    with pytest.raises(anthropic.PermissionDeniedError) as caught:
        server.anthropic.with_options(api_key=key).messages.create(**ASK)
    assert caught.value.body["error"]["type"] == "permission_error"
    with server.socket(f"/api/v1/stream?model=m&api_key={key}") as socket:
        assert "may not use" in textgen(socket, "a")[1]
    document = {"message": MESSAGES, "gen_conf": {"model": "m", "api_key": key}}
    assert b"may not use" in server.jina(document)
    assert [model.id for model in server.client.with_options(api_key=key).models.list()] == ["free"]
    assert list(call(server, key, "/status").json()["models"]) == ["free"]
    client = ollama.Client(server.url, headers={"x-api-key": key})
    assert [it.model for it in [*client.list().models, *client.ps().models]] == ["free:latest"] * 2
    assert 'model="m"' not in call(server, key, "/metrics").text
    unnamed = call(server, key, "/v1/completions", {"prompt": "a", "max_tokens": 1})
    assert unnamed.json()["model"] == "free"
    assert call(server, "boss", "/v1/models/m").ok


def test_usage_is_the_sum_of_the_replies_and_is_for_admins(server):
    key = new_key(server, "name='Team A'")
    replies = [call(server, key, "/v1/chat/completions", ASK | {"n": n}).json() for n in (1, 3)]
    call(server, key, "/v1/chat/completions", ASK | {"messages": []})
    assert len(server.take_finished()) == 3
    prompt, completion = (
        str(sum(reply["usage"][f"{part}_tokens"] for reply in replies))
        for part in ("prompt", "completion")
    )
    command = "usage", "--url", server.url, "--api-key"
    fingerprint = hashlib.sha256(key.encode()).hexdigest()[:12]
    assert ["Team A", fingerprint, "m", "2", prompt, "0", completion] in rows(run(*command, "boss"))
    earlier = run(*command, "boss", "--until", "2001-01-01", "--json")
    assert json.loads(earlier.stdout) == {"usage": []}
    assert "admin key" in refusal(*command, key)
    assert "'since' must be a day" in refusal(*command, "boss", "--since", "last week")


def test_the_record_has_the_replicas_account_of_the_first_token(server, monkeypatch):
    async def generate(job, requeued):
        first = Progress([5], replica="r1", cold_start_s=7, prefill_s=2)
        yield first
        yield replace(first, replica="r2", prefill_s=9, finish_reason="stop")

    monkeypatch.setattr(server.model, "generate", generate)
    call(server, "boss", "/v1/messages", ASK)
    [(record, _)] = server.take_finished()
    assert (record.replica, record.cold_start_s, record.prefill_s) == ("r2", 7, 2)
