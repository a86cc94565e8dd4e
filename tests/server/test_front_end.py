"""Many streams at once, and the loss of each process of the front end."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests

from tests.support.server import has_ended, process_named, running, wait_for, write_config

QUESTION = {"model": "tiny", "prompt": "a is", "seed": 1, "max_tokens": 5}


def check_that_streams_at_once_are_as_alone(server, model, faults):
    request = {"model": model, "prompt": "a", "max_tokens": 150, "extra_body": {"ignore_eos": True}}

    def whole(seed):
        return server.client.completions.create(**request, seed=seed).choices[0].text

    def start(seed):
        return server.client.completions.create(**request, seed=seed, stream=True)

    with ThreadPoolExecutor(8) as pool:
        with faults.brake(model):  # so that their tokens are due together
            streams = list(pool.map(start, range(8)))
            starts = [[next(stream) for _ in range(3)] for stream in streams]
        texts = [
            "".join(chunk.choices[0].text for chunk in [*first, *rest])
            for first, rest in zip(starts, streams, strict=True)
        ]
    assert texts == [whole(seed) for seed in range(8)]


def test_streams_that_share_bundles_are_as_they_are_alone(server, faults):
    check_that_streams_at_once_are_as_alone(server, "spare", faults)


def test_too_long_a_text_is_refused_and_not_tokenized(server):
    reply = server.post("/tokenize", {"model": "tiny", "prompt": "a is " * 3_000_000})
    assert (reply.status_code, reply.json()["error"]["param"]) == (413, "prompt")


@pytest.mark.slow
class TestLosses:
    @pytest.fixture(scope="class")
    def server(self, tiny, faults, tmp_path_factory):
        """One of its own, since these tests break it."""
        runner = "tests.support.faulty:Braked"
        model = {"source": str(tiny), "name": "tiny", "threads": 1, "runner": runner}
        config = write_config(tmp_path_factory.mktemp("front"), [model])
        with running(config, **faults.environment) as server:
            server.wait_until_ready()
            yield server

    def test_a_frozen_controller_stops_only_status(self, server):
        assert server.post("/v1/completions", QUESTION).ok
        controller = process_named(server, "ServeController")
        controller.suspend()
        try:
            with ThreadPoolExecutor(24) as pool:
                entries = list(pool.map(server.status, ["tiny"] * 24))
            assert {entry["state"] for entry in entries} == {"unknown"}
            assert server.post("/v1/completions", QUESTION | {"user": "a" * 100_000}).ok
        finally:
            controller.resume()

    def test_a_lost_tokenizer_fails_health_and_no_request(self, server):
        process_named(server, ":tokenizer").suspend()
        wait_for(lambda: server.get("/health").status_code == 503)
        assert "tokenizer" in server.get("/health").json()["error"]["message"]
        assert server.post("/v1/completions", QUESTION).ok
        wait_for(lambda: server.get("/health").ok)

    def test_a_request_in_a_frozen_ingress_gets_its_apis_error(self, server, faults):
        messages = [{"role": "user", "content": "a"}]
        body = {"max_tokens": 5000, "temperature": 0, "messages": messages}
        with ThreadPoolExecutor(1) as pool, faults.brake("tiny"):
            reply = pool.submit(server.post, "/v1/messages", body)
            wait_for(lambda: server.status("tiny")["replicas"][0]["running"])
            process_named(server, ":ingress").suspend()
            assert server.get("/health").status_code == 503
            assert reply.result().status_code == 503, reply.result().text
            assert reply.result().json()["type"] == "error"
            wait_for(lambda: is_healthy(server), 120)
            wait_for(lambda: not server.status("tiny")["replicas"][0]["running"])

    @pytest.mark.parametrize("signal", ["kill", "suspend"])
    def test_a_lost_proxy_is_replaced(self, server, faults, signal):
        check_that_streams_at_once_are_as_alone(server, "tiny", faults)
        proxy = process_named(server, "ProxyActor")
        getattr(proxy, signal)()
        wait_for(lambda: has_ended(proxy), 40)  # with Ray's own settings, a freeze lasts longer
        wait_for(lambda: is_healthy(server), 120)
        check_that_streams_at_once_are_as_alone(server, "tiny", faults)


def is_healthy(server):
    with suppress(requests.RequestException):
        return server.get("/health").ok
