"""Answers are the same, to the token, when their replica dies, freezes, hangs or fails."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.support.faulty import HANGING_PROMPT
from tests.support.server import has_ended, wait_for

LENGTH = 1000  # under the brake, far more than a model makes while a test disturbs it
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
    with server.client.completions.create(**request | kind) as chunks:
        for chunk in chunks:
            count = chunk.usage.completion_tokens if chunk.usage else ""
            yield f"{chunk.choices[0].text}{count}"


def over_a_socket(socket, kind):
    socket.send(json.dumps({"prompt": "a", "max_new_tokens": LENGTH, "ban_eos_token": True} | kind))
    while (frame := json.loads(socket.recv(120)))["event"] != "stream_end":
        yield frame["text"]
    assert "error" not in frame


def answers(server, faults, model, disturb):
    """Six answers, all of which are held in mid-sentence while `disturb` runs."""
    with ExitStack() as stack:
        streams = [over_sse(server, model, kind) for kind in COMPLETIONS]
        for kind in SOCKETS:  # they are read last, and must answer pings until then
            socket = stack.enter_context(
                server.socket(f"/api/v1/stream?model={model}", max_queue=None)
            )
            streams.append(over_a_socket(socket, kind))
        for stream in streams:
            stack.enter_context(closing(stream))  # or a failure would leave jobs for the next test
        with faults.brake(model):
            starts = [next(stream) for stream in streams]
            disturb()
        return [start + "".join(rest) for start, rest in zip(starts, streams, strict=True)]


@pytest.fixture(scope="module")
def undisturbed(server, faults):
    return answers(server, faults, "spare", lambda: None)


def replicas(server, model, count):
    return wait_for(lambda: len(found := server.status(model)["replicas"]) == count and found, 120)


def wait_until_idle(server, model, count):
    wait_for(lambda: not any(replica["running"] for replica in replicas(server, model, count)))


def busiest_replica(server, model):
    found = server.status(model)["replicas"]
    assert sum(replica["running"] for replica in found) == len(COMPLETIONS) + len(SOCKETS)
    return psutil.Process(max(found, key=lambda replica: replica["running"])["pid"])


def check_that_it_is_replaced(server, model, count, victim):
    wait_for(lambda: has_ended(victim))
    found = replicas(server, model, count)
    assert victim.pid not in [replica["pid"] for replica in found]
    assert [replica["kv_blocks_held"] for replica in found] == [0] * count


@pytest.mark.parametrize(
    ("model", "count", "signal"),
    [("spare", 1, "kill"), ("pair", 2, "kill"), ("pair", 2, "suspend")],
)
def test_answers_outlive_their_replica(server, faults, undisturbed, model, count, signal):
    victim = None

    def disturb():
        nonlocal victim
        victim = busiest_replica(server, model)
        getattr(victim, signal)()

    wait_until_idle(server, model, count)
    assert answers(server, faults, model, disturb) == undisturbed
    check_that_it_is_replaced(server, model, count, victim)


def short_answers(server, model):
    def ask(seed):
        request = {"model": model, "prompt": "a", "seed": seed, "max_tokens": 3}
        return server.client.completions.create(**request | ENDLESS).choices[0].text

    with ThreadPoolExecutor(24) as pool:
        return list(pool.map(ask, range(24)))


def test_a_replica_that_fails_every_step_is_replaced_and_fails_no_request(
    server, faults, undisturbed
):
    victim = None
    expected = short_answers(server, "spare")

    def disturb():
        nonlocal victim
        victim = busiest_replica(server, "pair")
        fault.enter_context(faults.fail_every_step(victim.pid))
        # If it stayed, it would be idle, and so attract most of these.
        assert short_answers(server, "pair") == expected

    wait_until_idle(server, "pair", 2)
    with ExitStack() as fault:
        assert answers(server, faults, "pair", disturb) == undisturbed
        check_that_it_is_replaced(server, "pair", 2, victim)


def test_a_stuck_engine_is_replaced(server, faults):
    def answer():
        request = {"model": "spare", "prompt": HANGING_PROMPT, "seed": 1, "max_tokens": 20}
        return server.client.completions.create(**request).choices[0].text

    expected = answer()
    [before] = replicas(server, "spare", 1)
    with faults.hang_once():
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
