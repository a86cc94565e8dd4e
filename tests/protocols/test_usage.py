"""A reply's usage is the request's record, from which the log line and the metrics are made."""

import json

import pytest

from tests.support.local import Scripted, serving
from tests.support.sockets import exllama, textgen

ASK = [{"role": "user", "content": "is it"}]
ANSWER_TOKENS = 4  # a space, two letters and the end token
CACHED = 2


class Caching(Scripted):
    """The first job finds a little of its prompt in the cache, and the others nearly all."""

    async def generate(self, job, again):
        cached = len(job.prompt) - 1 if self.jobs else CACHED
        async for progress in super().generate(job, again):
            progress.cached_tokens = cached
            yield progress


@pytest.fixture(scope="module")
def running(tiny_spec):
    with serving(tiny_spec, Caching(tiny_spec)) as server:
        yield server


@pytest.fixture
def server(running):
    running.take_finished()
    running.model.script[:] = ["ab"] * 4
    running.model.jobs.clear()
    return running


def recorded(server):
    [(record, _)] = server.take_finished()
    return record.prompt_tokens, record.cached_tokens, record.completion_tokens


def expected(server, answers=1):
    return len(server.model.jobs[0].prompt), CACHED, answers * ANSWER_TOKENS


def last_usage(reply, stream):
    if not stream:
        return reply.json()["usage"]
    lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
    usages = [event.get("response", event).get("usage") for event in map(json.loads, lines)]
    return [usage for usage in usages if usage][-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_four_answers_count_their_prompt_once(server, path, stream):
    reply = server.post(path, {"messages": ASK, "prompt": "is it", "n": 4, "stream": stream})
    usage = last_usage(reply, stream)
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    replied = usage["prompt_tokens"], cached, usage["completion_tokens"]
    assert replied == recorded(server) == expected(server, answers=4)


@pytest.mark.parametrize("stream", [False, True])
def test_responses(server, stream):
    usage = last_usage(server.post("/v1/responses", {"input": ASK, "stream": stream}), stream)
    cached = usage["input_tokens_details"]["cached_tokens"]
    replied = usage["input_tokens"], cached, usage["output_tokens"]
    assert replied == recorded(server) == expected(server)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(server, stream):
    reply = server.post("/v1/messages", {"messages": ASK, "max_tokens": 9, "stream": stream})
    usage = last_usage(reply, stream)
    cached = usage["cache_read_input_tokens"]
    replied = usage["input_tokens"] + cached, cached, usage["output_tokens"]
    assert replied == recorded(server) == expected(server)


def test_the_textgen_socket(server):
    with server.socket("/api/v1/stream") as socket:
        textgen(socket, "is it")
        assert recorded(server) == expected(server)


def test_the_exllama_socket(server):
    with server.socket("/") as socket:
        exllama(socket, "oneShotInfer", text="is it", maxNew=9)
        assert recorded(server) == expected(server)


def test_jina(server):
    server.jina({"message": ASK})
    assert recorded(server) == expected(server)
