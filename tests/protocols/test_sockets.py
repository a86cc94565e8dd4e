"""The WebSocket protocols and Jina's messages, before a scripted model."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import InvalidStatus

from serve_app.config import Config
from serve_app.errors import UnavailableError
from serve_app.protocols import cumulative
from serve_app.protocols.gate import Gate
from serve_app.protocols.jina import endpoints, wire
from serve_app.service import Service
from tests.support.local import LocalTokenizers, Scripted, serving
from tests.support.models import spec_for
from tests.support.server import ROOT
from tests.support.sockets import exllama, textgen

FRAMES = json.loads((ROOT / "tests/data/jina_frames.json").read_text())


@pytest.fixture(scope="module")
def spec(smollm):
    return spec_for(smollm, max_context=1200)


@pytest.fixture(scope="module")
def server(spec):
    settings = {"allowed_origins": ["https://Friend.example/"], "echo_plain_prompts": True}
    with serving(spec, Scripted(spec), **settings) as server:
        yield server


@pytest.fixture(autouse=True)
def every_frame(monkeypatch):
    monkeypatch.setattr(cumulative, "_CHARACTERS_PER_S", float("inf"))


def test_cumulative_frames_are_coalesced(server, monkeypatch):
    monkeypatch.setattr(cumulative, "_CHARACTERS_PER_S", 1e-6)
    server.model.script.append(" b" * 500)
    with server.socket("/") as socket:
        replies = exllama(socket, "other", text="a", maxNew=600)
    assert [reply["response"] for reply in replies] == [" b", " b" * 500, " b" * 500 + "</s>"]


def test_textgen_defaults_and_json_prompts_on_one_connection(server):
    server.model.script += [" b c\nHuman: d", " b", " b", " b Human: c. d"]
    with server.socket("/api/v1/stream") as socket:
        assert textgen(socket, "a") == ("a b c\n", None)
        sampling = server.model.jobs[-1].sampling
        assert (sampling.temperature, sampling.top_p, sampling.max_tokens) == (1.0, 0.9, 999)
        assert textgen(socket, '{"text": 1}') == ('{"text": 1} b', None)
        assert textgen(socket, " a" * 1100)[0].endswith(" a b")
        assert server.model.jobs[-1].sampling.max_tokens > 0
        options = {
            "stopping_strings": ["."],
            "truncation_length": 7,
            "max_new_tokens": 5,
            "seed": 3,
        }
        assert textgen(socket, {"prompt": "x y z", "mirostat": 0, **options}) == (
            " b Human: c",
            None,
        )
        assert (server.model.prompt, server.model.jobs[-1].sampling.seed) == (" y z", 3)


def test_textgen_keeps_its_prompt_and_its_stops(server):
    server.model.script.append(" b STOP c")
    options = {"max_new_tokens": 2048, "truncation_length": 2048, "ban_eos_token": True}
    with server.socket("/api/v1/stream") as socket:
        assert (
            textgen(socket, {"prompt": "x y z", "stopping_strings": "STOP", **options})[0] == " b "
        )
    assert (server.model.prompt, server.model.jobs[-1].sampling.min_tokens) == ("x y z", 1200)


def test_textgen_errors_end_the_answer_and_not_the_connection(server):
    server.model.script += [" b", UnavailableError("It has gone."), " b", KeyError(), " b"]
    with server.socket("/api/v1/stream") as socket:
        assert "binary" in textgen(socket, b"a")[1]
        assert "at most" in textgen(socket, "a" * 3_000_000)[1]
        assert "'top_p'" in textgen(socket, {"prompt": "a", "top_p": 9})[1]
        assert "maximum context length" in textgen(socket, " a" * 1200)[1]
        assert textgen(socket, {"prompt": "a"}) == (" b", "It has gone.")
        assert "its log has the details" in textgen(socket, {"prompt": "a"})[1]
        assert textgen(socket, {"prompt": "a"}) == (" b", None)
    with server.socket("/api/v1/stream?model=other") as socket:
        assert "'other' does not exist" in textgen(socket, "a")[1]


def test_exllama_actions(server):
    server.model.script += [" b c,d e", " b c,d e"]
    with server.socket("/any/path") as socket:
        assert exllama(socket, "echo") == [{}]
        assert exllama(socket, "estimateToken", text="one two three") == [{"response": 3}]
        for length, text in (("2", " two three"), (9, "one two three"), (0, "")):
            assert exllama(socket, "leftTrim", text="one two three", desiredLen=length) == [
                {"response": text}
            ]
        numbers = {
            "maxNew": "1198",
            "temp": "0.5",
            "top_k": "0",
            "rep_pen": 1.1,
            "text": "one two three",
        }
        assert exllama(socket, "oneShotInfer", stopToken=",d", **numbers) == [
            {"response": " b c", "utilContext": " two three b c"}
        ]
        assert server.model.jobs[-1].sampling.temperature == 0.5
        assert exllama(socket, "other", text="a", maxNew=9, stopToken="x,d") == [
            {"response": response, "utilContext": "a" + response.removesuffix("</s>")}
            for response in (" b", " b c", " b c,", " b c,</s>")
        ]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "must be a JSON object"),
        (b"{}", "binary"),
        ('"' + "a" * 3_000_000, "at most"),
        ('{"request_id": 1}', "'action'"),
        ('{"action": "leftTrim", "request_id": 1, "text": "a"}', "'desiredLen'"),
        ('{"action": "go", "request_id": 1, "text": "a", "maxNew": 1200}', "'maxNew'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_exllama_errors_keep_the_connection(server, frame, message):
    with server.socket("/") as socket:
        socket.send(frame)
        reply = json.loads(socket.recv(30))
        assert (message in reply["error"], {*reply}) == (True, {"action", "request_id", "error"})
        assert exllama(socket, "echo") == [{}]


values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3
)
keys = st.sampled_from(
    ["text", "prompt", "maxNew", "desiredLen", "temp", "seed", "stopToken", "top_k"]
)


@settings(max_examples=60)
@given(st.dictionaries(keys, values), st.sampled_from(["leftTrim", "oneShotInfer", "go"]))
def test_any_frame_gets_its_last_frame(server, fields, action):
    server.model.script[:] = [" b", " b"]
    with server.socket("/") as first, server.socket("/api/v1/stream") as second:
        first.send(json.dumps({"action": action, "request_id": 0, **fields}))
        assert {"response", "error"} & {*json.loads(first.recv(30))}
        text, error = textgen(second, fields)
        assert error or text.endswith(" b")
    server.take_finished()  # the first answer was left unread, and may still use the script
    server.model.script.clear()


PIECES = [*'{}[]",:\\ 1\x00\ufeff', '"prompt"', '"\\ud800"', "NaN", "1e999", "9" * 5000, "null"]
junk = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
SHELLS = ['{"prompt": %s}', '{"prompt": "a", "seed": %s}', '{"action": "echo", "request_id": %s}']
raw_frames = st.binary(max_size=4) | junk | st.builds(str.__mod__, st.sampled_from(SHELLS), junk)


@settings(max_examples=40)
@given(st.lists(raw_frames, max_size=5))
def test_any_frames_are_each_answered_in_turn_and_none_is_our_fault(server, frames):
    server.model.script[:] = [" b"] * 6
    with server.socket("/") as first, server.socket("/api/v1/stream") as second:
        for frame in frames:
            first.send(frame)
            second.send(frame)
        for _ in frames:
            assert json.loads(reply := first.recv(30)).keys() >= {"action", "request_id"}
            while json.loads(ending := second.recv(30))["event"] != "stream_end":
                pass
            assert "its log has the details" not in reply + ending
        assert exllama(first, "echo") == [{}]
        assert textgen(second, {"prompt": "a"}) == (" b", None)
    server.model.script.clear()


def test_pages_of_other_origins_are_refused(server):
    for origin in (server.url, "https://friend.example"):
        with server.socket("/", origin=origin) as socket:
            assert exllama(socket, "echo") == [{}]
    for path in ("/", "/api/v1/stream"):
        with pytest.raises(InvalidStatus, match="403"):
            server.socket(path, origin="https://stranger.example").__enter__()


@pytest.mark.parametrize("record", FRAMES[:-1], ids=lambda record: record["what"][:30])
def test_jinas_recorded_frames(record):
    request_id, endpoint, document = wire.read(wire.Frame(bytes.fromhex(record["request_hex"])))
    del document["id"]
    assert {"endpoint": endpoint, **document} == record["request_meaning"]
    for data, text in zip(record["reply_hex"], record["reply_meaning"]["texts"], strict=False):
        ours, theirs = wire.text_reply(request_id, text), wire.Frame(bytes.fromhex(data))
        assert (
            wire.read(ours)[2] | {"id": 0}
            == wire.read(theirs)[2] | {"id": 0}
            == {"id": 0, "text": text}
        )


@pytest.mark.parametrize(
    ("index", "texts", "error"),
    [
        (0, ["x y a"], ""),
        (1, ["x", "x y", "x y a"], ""),
        (2, [], "bad_words_ids"),
        (3, ["x", "x y", "x y "], ""),
        (7, [], "/nope"),
    ],
)
def test_jinas_endpoints(spec, index, texts, error):
    model = Scripted(spec)
    model.script.append("x y a")

    async def replies():
        frame = wire.Frame(bytes.fromhex(FRAMES[index]["request_hex"]))
        gate = Gate(Service([model], LocalTokenizers(spec)), Config(models=[spec.config]))
        return [f async for f in endpoints.stream_doc(gate, frame, {})]

    frames = asyncio.run(replies())
    assert [document["text"] for frame in frames if (document := wire.read(frame)[2])] == texts
    assert error.encode() in frames[-1].data
    if index == 1:
        assert (model.jobs[0].sampling.max_tokens, model.jobs[0].sampling.temperature) == (512, 0)
