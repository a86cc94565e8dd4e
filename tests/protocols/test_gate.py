"""Keys, CORS and the log, on every protocol."""

import json
import logging

import anthropic
import openai
import pytest
import requests
from websockets.exceptions import InvalidStatus

from serve_app.errors import OverloadedError, UnavailableError
from tests.support.local import Scripted, serving
from tests.support.server import wait_for
from tests.support.sockets import exllama, textgen

KEY, OTHER = "secret-one", "secret+two/="
FINGERPRINT = "ea77193cc4e6"  # printf %s secret-one | sha256sum
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
ASK = {"model": "m", "messages": [{"role": "user", "content": "private"}], "max_tokens": 9}
DOCUMENT = {"message": ASK["messages"]}
PHASES = ("prepare", "cold_start", "queue", "prefill", "decode")
FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "keys.txt"


@pytest.fixture(scope="module")
def running(tiny_spec, file):
    file.write_text(KEY)
    settings = {"api_keys_file": str(file), "allowed_origins": ["https://Friend.example/"]}
    with serving(tiny_spec, Scripted(tiny_spec), **settings) as server:
        yield server


@pytest.fixture
def server(running, file):
    """`lines(count)` returns what was logged of the test's requests, which must be that many."""
    running.take_finished()
    file.write_text(f"{KEY}\n{OTHER}\n")
    running.model.script[:], endings = ["ab"] * 9, []
    logged, logger, handler = [], logging.getLogger("ray.serve"), logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())

    def lines(count):
        endings.extend((record.id, status) for record, status in running.take_finished())
        found = [json.loads(text[8:]) for text in logged if text.startswith("request ")]
        assert [(line["id"], line["status"]) for line in found] == endings
        assert len(found) == count
        return found

    running.lines, level = lines, logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield running
    logger.removeHandler(handler)
    logger.setLevel(level)
    assert not [text for text in logged if "secret" in text or "private" in text]


def statuses(server, count):
    return [line["status"] for line in server.lines(count)]


def test_only_health_and_the_page_are_open(server):
    for path in ("/health", "/", "/static/index.html"):
        assert server.get(path).status_code == 200
    paths = requests.get(f"{server.url}/openapi.json", headers=WITH_KEY).json()["paths"]
    del paths["/health"]
    closed = [(method, path) for path, methods in paths.items() for method in methods]
    closed += [("get", "/openapi.json"), ("get", "/static"), ("post", "/health"), ("get", "/x")]
    assert ("get", "/status") in closed
    for method, path in closed:
        reply = requests.request(method, server.url + path, params={"api_key": KEY})
        assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer"), path
    assert server.get("/static/..%2Fstatus").status_code == 404
    assert statuses(server, len(closed) + 2) == [200, *[401] * len(closed), 404]


def test_the_sdks_send_their_keys_and_know_a_refusal(server):
    with pytest.raises(openai.AuthenticationError, match="not valid"):
        server.client.with_options(api_key="secret-wrong").chat.completions.create(**ASK)
    with pytest.raises(anthropic.AuthenticationError, match="not valid") as caught:
        server.anthropic.messages.create(**ASK)
    assert caught.value.body["error"]["type"] == "authentication_error"
    assert statuses(server, 2) == [401, 401]
    server.client.with_options(api_key=KEY).chat.completions.create(**ASK)
    server.anthropic.with_options(api_key=OTHER).messages.create(**ASK)
    both = {"Authorization": f"bearer  {KEY}", "x-api-key": "dummy"}
    assert server.post("/v1/messages", ASK, headers=both).ok
    first, second, third = (job.tenant for job in server.model.jobs[-3:])
    assert first == third == FINGERPRINT != second
    server.lines(5)


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("", {"additional_headers": WITH_KEY}),
        ("", {"additional_headers": {"x-api-key": KEY}}),
        ("", {"subprotocols": ["bearer", KEY]}),
        (f"?api_key={OTHER}", {}),
        ("?model=m&api_key=secret%2Btwo%2F%3D", {}),
    ],
)
def test_a_websocket_takes_a_key_however_its_client_can_send_one(server, query, options):
    with server.socket(f"/{query}", **options) as socket:
        assert exllama(socket, "echo") == [{}]
        assert socket.subprotocol == options.get("subprotocols", [None])[0]
    assert statuses(server, 1) == [200]


def test_a_websocket_without_a_key_is_refused_at_any_path(server):
    for path in ("/", "/health", "/static/a", "/api/v1/stream", "/?api_key=secret-wrong"):
        with pytest.raises(InvalidStatus, match="401"):
            server.socket(path, subprotocols=["bearer"]).__enter__()
    assert statuses(server, 5) == [401] * 5


def test_a_withdrawn_key_stops_working_on_an_open_websocket_too(server, file):
    with server.socket(f"/api/v1/stream?api_key={KEY}") as socket:
        assert textgen(socket, "private") == (" ab", None)
        file.write_text("secret-new")
        assert textgen(socket, "private") == ("", "The API key is not valid.")
        opening = socket.response.headers["x-request-id"]
    lines = [(line["id"], line["status"]) for line in server.lines(2)]
    assert lines == [(f"{opening}.1", 200), (f"{opening}.2", 401)]
    assert server.post("/v1/messages", ASK, headers=WITH_KEY).status_code == 401
    assert server.post("/v1/messages", ASK, headers={"x-api-key": "secret-new"}).ok
    server.lines(4)


def test_grpc_takes_a_key_from_metadata_or_the_document(server):
    assert b"needs an API key" in server.jina(DOCUMENT)
    assert b"needs an API key" in server.jina(DOCUMENT | {"gen_conf": {"api_key": 5}})
    assert b"not valid" in server.jina(DOCUMENT, authorization="Bearer secret-wrong")
    server.jina(DOCUMENT, authorization=f"Bearer {KEY}", request_id="from-ray")
    server.jina(DOCUMENT | {"gen_conf": {"api_key": KEY}})
    lines = server.lines(5)
    endings = [(line["status"], line["key"], line["completion_tokens"]) for line in lines]
    assert endings == [(401, "", 0)] * 3 + [(200, FINGERPRINT, 4)] * 2
    assert lines[3]["id"] == "from-ray"


def test_cors_is_for_the_listed_origins(server, tiny_spec):
    def preflight(server, origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        return requests.options(f"{server.url}/v1/messages", headers={"Origin": origin, **asks})

    allowed = "Access-Control-Allow-Origin"
    reply = preflight(server, FRIEND)
    assert (reply.status_code, reply.headers[allowed]) == (200, FRIEND)
    assert allowed not in preflight(server, "https://stranger.example").headers
    refusal = server.post("/v1/messages", ASK, headers={"Origin": FRIEND})
    assert (refusal.status_code, refusal.headers[allowed]) == (401, FRIEND)
    server.lines(1)
    with serving(tiny_spec, server.model) as plain:
        assert allowed not in preflight(plain, FRIEND).headers


def test_a_line_has_the_id_and_the_counts_that_the_client_got(server):
    assert requests.get(f"{server.url}/status", headers=WITH_KEY).ok
    reply = server.post("/v1/chat/completions", ASK | {"n": 2}, headers=WITH_KEY)
    [line], usage = server.lines(1), reply.json()["usage"]
    phases = [line.pop(f"{name}_s") for name in PHASES]
    assert sum(phases[:-1]) == pytest.approx(line.pop("first_token_s"), abs=0.003)
    assert min(phases) >= 0 and sum(phases) == pytest.approx(line.pop("total_s"), abs=0.004)
    assert usage["prompt_tokens"] == len(server.model.jobs[-1].prompt)
    assert line == {
        "id": reply.headers["x-request-id"],
        "route": "POST /v1/chat/completions",
        "status": 200,
        "key": FINGERPRINT,
        "key_name": "",
        "model": "m",
        "replica": "",
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": 0,
        "completion_tokens": usage["completion_tokens"],
        "failovers": 0,
    }


def test_a_clients_text_stays_text_in_the_log(server):
    requests.get(f"{server.url}/a%0Arequest%1B", headers={"x-request-id": 'a-1"\t\x9b' + "b" * 999})
    [line] = server.lines(1)
    assert (line["id"], line["route"]) == ("a-1???" + "b" * 154, "GET /a\nrequest\x1b")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("stream", [False, True])
def test_an_error_counts_as_itself_even_inside_a_stream(server, path, stream):
    server.model.script[:] = ["ab", UnavailableError("Gone."), "ab", KeyError()]
    replies = [server.post(path, ASK | {"stream": stream}, headers=WITH_KEY) for _ in range(2)]
    assert [reply.status_code for reply in replies] == ([200, 200] if stream else [503, 500])
    assert statuses(server, 2) == [503, 500]


def test_retry_after_is_the_errors_own(server):
    server.model.script[:] = ["", error := OverloadedError("Full.")]
    error.retry_after_s = 7
    assert server.post("/v1/messages", ASK, headers=WITH_KEY).headers["Retry-After"] == "7"
    assert statuses(server, 1) == [429]


def test_a_client_that_left_is_499(server):
    server.model.script[:] = ["ab", ...] * 3
    with server.post("/v1/messages", ASK | {"stream": True}, headers=WITH_KEY, stream=True) as r:
        next(r.iter_lines())
    with server.socket(f"/api/v1/stream?api_key={KEY}") as socket:
        socket.send("private")
        socket.recv(30)
    jobs = len(server.model.jobs)
    with server.send_unread("/v1/messages", WITH_KEY, **ASK):
        wait_for(lambda: len(server.model.jobs) > jobs)
    assert statuses(server, 3) == [499] * 3
