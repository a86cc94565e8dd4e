"""Queues, clients that leave, and /status."""

from contextlib import ExitStack, suppress

import openai
import psutil
import pytest

from tests.support.models import llama_style_tokenizer
from tests.support.server import wait_for
from tests.support.sockets import exllama

ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True}


def load(server, model):
    """Queued, running, and whether any KV block is held."""
    status = server.status(model)
    [replica] = status["replicas"]
    return status["queued"], replica["running"], replica["kv_blocks_held"] > 0


def test_status_and_health(server):
    assert server.get("/health").status_code == 200
    status = server.status("smollm")
    [replica] = status["replicas"]
    assert (status["state"], status["error"], status["queued"]) == ("ready", None, 0)
    assert (replica["device"], replica["gpu_ids"], replica["runner"]) == ("cpu", [], "fused")
    assert "smollm" in psutil.Process(replica["pid"]).cmdline()[0]


def test_only_a_request_wakes_a_sleeping_model_and_idle_sockets_block_none(server):
    with ExitStack() as idle:
        sockets = [idle.enter_context(server.socket("/?model=sleepy")) for _ in range(500)]
        assert exllama(sockets[0], "estimateToken", text="a is") == [{"response": 3}]
        for path in ("/health", "/v1/models", "/status", "/tokenizer_info?model=sleepy"):
            assert server.get(path).ok
        assert server.post("/v1/completions", {"model": "tiny", "prompt": "a"}).ok
    assert (server.status("sleepy")["state"], server.status("sleepy")["replicas"]) == ("asleep", [])
    reply = server.client.completions.create(model="sleepy", prompt="a", max_tokens=1)
    assert (reply.usage.completion_tokens, server.status("sleepy")["state"]) == (1, "ready")


def test_the_ingress_loads_no_torch(server):
    assert not [name for name in server.ingress_libraries() if "torch" in name]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("prompt", ["a", [7] * 60_000], ids=["decoding", "prefill"])
def test_a_client_that_leaves_frees_its_sequence(server, braked, prompt, stream):
    with server.send_unread(**ENDLESS | {"model": "narrow", "prompt": prompt, "stream": stream}):
        wait_for(lambda: load(server, "narrow") == (0, 1, True))
    wait_for(lambda: load(server, "narrow") == (0, 0, False), 5)


def test_a_stop_string_frees_the_sequence(server, braked):
    space_is = llama_style_tokenizer().convert_tokens_to_ids("▁is")
    stopping = {"model": "narrow", "stop": "is is", "logit_bias": {space_is: 100}}
    [choice] = server.post("/v1/completions", ENDLESS | stopping).json()["choices"]
    assert choice["finish_reason"] == "stop"
    wait_for(lambda: load(server, "narrow") == (0, 0, False), 5)


def test_the_queue_is_bounded_and_forgets_clients_that_leave(server, braked):
    with server.send_unread(model="narrow", stream=True, **ENDLESS) as first:
        wait_for(lambda: load(server, "narrow") == (0, 1, True))
        with server.send_unread(model="narrow", stream=True, **ENDLESS):
            wait_for(lambda: load(server, "narrow") == (1, 1, True))
            with pytest.raises(openai.RateLimitError) as caught:
                server.client.completions.create(model="narrow", prompt="a", stream=True)
            assert caught.value.response.headers["Retry-After"] == "1"
            assert server.post("/v1/completions", {"model": "tiny", "prompt": "a"}).ok
        wait_for(lambda: load(server, "narrow") == (0, 1, True), 5)
        with server.send_unread(model="narrow", prompt="a", max_tokens=1) as patient:
            wait_for(lambda: load(server, "narrow") == (1, 1, True))
            first.close()
            assert patient.recv(12) == b"HTTP/1.1 200"
    wait_for(lambda: load(server, "narrow") == (0, 0, False), 5)


def test_a_client_that_never_reads_is_dropped(server, faults):
    loud = ENDLESS | {"model": "narrow", "stream": True, "logprobs": 20}
    with ExitStack() as stack:
        with faults.brake("narrow"):
            deaf = stack.enter_context(server.send_unread(**loud))
            wait_for(lambda: load(server, "narrow") == (0, 1, True))
        # By then it has sent more than the system's buffers hold, and is far from its end.
        with faults.brake("narrow", from_position=30_000):
            wait_for(lambda: load(server, "narrow") == (0, 0, False), 120)
        tail = b""
        with suppress(ConnectionResetError):
            while part := deaf.recv(1 << 20):
                tail = tail[-100:] + part
    assert tail
    assert b"[DONE]" not in tail
