"""Answers are the same, to the token, when their replica dies, freezes or hangs."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.faulty import HANGING_PROMPT
from tests.support.server import wait_for

LENGTH = 3000
SCHEMA = {"type": "array", "items": {"enum": ["abc", "xyz", 12]}, "minItems": 600, "maxItems": 600}
ENDLESS = {"extra_body": {"ignore_eos": True}}
COMPLETIONS = [
    ENDLESS | {"temperature": 0},
    ENDLESS | {"presence_penalty": 0.5},
    {"extra_body": {"guided_json": SCHEMA}},
    {"extra_body": {"guided_regex": "([a-f]{3}:[g-z]{2} ){2000}"}},
]
SOCKETS = [{"do_sample": False}, {"seed": 3, "repetition_penalty": 1.2}]


def over_sse(server, model, kind):
    request = {"model": model, "prompt": "a", "seed": 3, "max_tokens": LENGTH, "stream": True}
    for chunk in server.client.completions.create(**request | kind):
        yield chunk.choices[0].text + (str(chunk.usage.completion_tokens) if chunk.usage else "")


def over_a_socket(socket, kind):
    socket.send(json.dumps({"prompt": "a", "max_new_tokens": LENGTH, "ban_eos_token": True} | kind))
    while (frame := json.loads(socket.recv(120)))["event"] != "stream_end":
        yield frame["text"]
    assert "error" not in frame


def answers(server, model, disturb):
    with ExitStack() as stack:
        path = f"/api/v1/stream?model={model}"
        streams = [over_sse(server, model, kind) for kind in COMPLETIONS] + [
            over_a_socket(stack.enter_context(server.socket(path)), kind) for kind in SOCKETS
        ]
        starts = [next(stream) for stream in streams]
        disturb()
        return [start + "".join(rest) for start, rest in zip(starts, streams, strict=True)]


@pytest.fixture(scope="module")
def undisturbed(server):
    return answers(server, "spare", lambda: None)


def replicas(server, model, count):
    return wait_for(lambda: len(found := server.status(model)["replicas"]) == count and found, 120)


@pytest.mark.parametrize(
    ("model", "count", "signal"),
    [("spare", 1, "kill"), ("pair", 2, "kill"), ("pair", 2, "suspend")],
)
def test_answers_outlive_their_replica(server, undisturbed, model, count, signal):
    victims = []

    def disturb():
        found = server.status(model)["replicas"]
        assert sum(replica["running"] for replica in found) == len(undisturbed)
        victims.append(psutil.Process(max(found, key=lambda r: r["running"])["pid"]))
        getattr(victims[0], signal)()

    replicas(server, model, count)
    assert answers(server, model, disturb) == undisturbed
    wait_for(lambda: not victims[0].is_running() or victims[0].status() == psutil.STATUS_ZOMBIE)
    assert [r["kv_blocks_held"] for r in replicas(server, model, count)] == [0] * count


def test_a_stuck_engine_is_replaced(server, tiny):
    def answer():
        request = {"model": "spare", "prompt": HANGING_PROMPT, "seed": 1, "max_tokens": 20}
        return server.client.completions.create(**request).choices[0].text

    expected, [before] = answer(), replicas(server, "spare", 1)
    (tiny / "hang").touch()
    assert answer() == expected
    assert replicas(server, "spare", 1)[0]["pid"] != before["pid"]


def test_a_request_outlives_its_tokenizer(server):
    [tokenizer] = [p for p in server.process.children(True) if ":tokenizer" in "".join(p.cmdline())]
    body = {"model": "tiny", "prompt": "a is " * 400_000}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.post, "/tokenize", body)
        idle = tokenizer.cpu_times().user
        wait_for(lambda: tokenizer.cpu_times().user > idle + 0.2)
        tokenizer.kill()
        assert not reply.done()
    assert reply.result().json()["count"] > 800_000
