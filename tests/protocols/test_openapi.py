"""/openapi.json, and Schemathesis's requests from it."""

import os

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support.local import Scripted, serving
from tests.support.retrieval import byte_vocabulary_for_openais, tiny_embedder_and_ranker

EXAMPLES = int(os.environ.get("SCHEMATHESIS_EXAMPLES", 12))
TURN = {"role": "user", "content": "a"}
CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
POSTS = {  # the least that each accepts
    CHAT: {"messages": [TURN]},
    COMPLETIONS: {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    MESSAGES: {"messages": [TURN], "max_tokens": 5},
    "/v1/messages/count_tokens": {"messages": [TURN]},
    "/v1/embeddings": {"input": "a"},
    "/v2/embed": {"texts": ["a"]},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
    "/api/chat": {"messages": [TURN]},
    "/api/generate": {"prompt": "a"},
    "/api/embed": {"input": "a"},
    "/api/embeddings": {"prompt": "a"},
    "/api/show": {},
}
ALIASES = ["/rerank", "/v2/rerank"]
GETS = ["/health", "/status", "/v1/models", "/v1/models/{name}", "/tokenizer_info"]
GETS += ["/api/version", "/api/tags", "/api/ps"]
CHANGES = ["/api/pull", "/api/delete"]  # made-up names must not reach the hub
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def server(tiny_spec, tmp_path_factory):
    others = tiny_embedder_and_ranker(tmp_path_factory.mktemp("retrieval"))
    with (
        byte_vocabulary_for_openais(),
        serving(tiny_spec, Scripted(tiny_spec), *others, limits={"n": 4}) as server,
    ):
        server.document = server.get("/openapi.json").json()
        yield server


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def is_described(server, path, body):
    content = server.document["paths"][path]["post"]["requestBody"]["content"]
    whole = content["application/json"]["schema"] | {"components": server.document["components"]}
    return jsonschema.Draft202012Validator(whole).is_valid(body)


def answer(server, case):
    server.model.script[:] = ["ab"] * 100
    reply = case.call(timeout=30)
    case.validate_response(reply, checks=CHECKS)
    return reply.status_code


def test_it_is_valid_and_has_every_route(server, schema):
    schema.validate()
    assert {*server.document["paths"]} == {*POSTS, *ALIASES, *GETS, *CHANGES}


@pytest.mark.parametrize(
    ("path", "body", "accepted"),
    [
        (CHAT, {"messages": [TURN], "stop": "x", "tool_choice": "none", "n": None}, True),
        (CHAT, {"messages": [TURN | {"content": [{"type": "text", "text": "a"}]}]}, True),
        (CHAT, {"messages": [TURN], "n": 4.0, "unknown": 1}, True),
        (CHAT, {"messages": [TURN], "n": 5}, False),
        (CHAT, {"messages": [TURN], "max_tokens": -1}, False),
        (CHAT, {"messages": [TURN], "tool_choice": "any"}, False),
        (CHAT, {"messages": []}, False),
        (COMPLETIONS, {"prompt": ["a", [5]]}, True),
        (COMPLETIONS, {"prompt": [5]}, True),
        (COMPLETIONS, {"prompt": 5}, False),
        ("/v1/responses", {"input": "a"}, True),
        (MESSAGES, {"messages": [TURN], "max_tokens": 1}, True),
        (MESSAGES, {"messages": [TURN]}, False),
        ("/tokenize", {"prompt": "a"}, True),
        ("/tokenize", {"messages": [TURN]}, True),
        ("/tokenize", {}, False),
        ("/api/chat", {"messages": [TURN], "format": "", "keep_alive": "1h30m"}, True),
        ("/api/chat", {"messages": [TURN], "think": "very"}, False),
    ],
)
def test_it_agrees_with_the_server(server, path, body, accepted):
    server.model.script[:] = ["ab"] * 4
    assert (server.post(path, body).ok, is_described(server, path, body)) == (accepted, accepted)


def test_an_answer_that_is_an_array(server, schema):
    body = {"query": "a", "texts": ["b"]}
    case = schema["/rerank"]["POST"].Case(body=body, media_type="application/json")
    assert answer(server, case) == 200


@pytest.mark.parametrize("path", GETS)
def test_generated_gets(server, schema, path):
    @settings(max_examples=10, suppress_health_check=list(HealthCheck))
    @given(schema[path]["GET"].as_strategy())
    def run(case):
        assert answer(server, case) in (200, 404)

    run()


@pytest.mark.slow
@pytest.mark.parametrize("path", POSTS)
def test_generated_posts(server, schema, path):
    """No 500 and no hang, and the server accepts nothing that the document rules out."""
    operation, seen = schema[path]["POST"], set()

    def send(case):
        seen.add(status := answer(server, case))
        assert status != 200 or is_described(server, path, case.body)

    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]))
    def run(case):
        send(case)
        # Most bodies fail at their first field. Alone, each field gets much further.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            send(operation.Case(body=POSTS[path] | {name: value}, media_type="application/json"))

    run()
    assert seen >= {200, 400}
