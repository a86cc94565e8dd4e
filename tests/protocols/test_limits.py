"""Each limit of the config, at its value and one past it."""

import http.client
import json
from dataclasses import replace

import pytest

from serve_app.config import Limits
from serve_app.errors import RequestError
from serve_app.protocols.limits import check_counts
from serve_app.text.encoder import Encoder
from serve_app.types import Chat
from tests.support.local import Scripted, serving
from tests.support.models import spec_for
from tests.support.sockets import exllama, textgen
from tests.support.vision import data_url, encoded, picture, tiny_vision_model

LOW = {
    "body_bytes": 2000,
    "frame_characters": 300,
    "json_depth": 9,
    "messages": 3,
    "prompts": 4,
    "n": 5,
    "stop_strings": 2,
}
TURN = {"role": "user", "content": "a"}
BODY = {"messages": [TURN], "prompt": "a", "max_tokens": 5}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def server(tiny_spec):
    with serving(tiny_spec, Scripted(tiny_spec), limits=LOW) as server:
        server.model.script += ["b"] * 100
        yield server


def nested(levels):
    """For a field of the request, which is one level itself."""
    return json.loads("[" * (levels - 1) + "0" + "]" * (levels - 1))


@pytest.mark.parametrize(
    ("limit", "path", "field", "make"),
    [
        ("json_depth", CHAT, "ignored", nested),
        ("messages", CHAT, "messages", lambda count: [TURN] * count),
        ("messages", "/v1/messages", "messages", lambda count: [TURN] * count),
        ("messages", "/v1/messages/count_tokens", "messages", lambda count: [TURN] * count),
        ("messages", "/v1/responses", "input", lambda count: [TURN] * count),
        ("messages", "/tokenize", "messages", lambda count: [TURN] * count),
        ("prompts", COMPLETIONS, "prompt", lambda count: ["a"] * count),
        ("n", CHAT, "n", int),
        ("n", COMPLETIONS, "n", float),
        ("stop_strings", CHAT, "stop", lambda count: ["x"] * count),
        ("stop_strings", "/v1/messages", "stop_sequences", lambda count: ["x"] * count),
    ],
)
def test_over_http(server, limit, path, field, make):
    most = LOW[limit]
    rest = {} if field == "input" else BODY  # Responses refuses `prompt`
    assert server.post(path, rest | {field: make(most)}).status_code == 200
    refusal = server.post(path, rest | {field: make(most + 1)})
    assert refusal.status_code == 400
    assert f" {most} " in refusal.json()["error"]["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body(server, chunked):
    for size, status in ((2000, 200), (2001, 413)):
        body = json.dumps(BODY).ljust(size).encode()
        data = iter([body[:1500], body[1500:]]) if chunked else body
        assert server.post(CHAT, data=data).status_code == status


def test_a_body_that_is_announced_as_too_large_is_not_waited_for(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("POST", CHAT, headers={"Content-Length": "2001"})
    assert connection.getresponse().status == 413
    connection.close()


def test_over_websockets(server):
    with server.socket("/api/v1/stream") as socket:
        for within, past, message in (
            ("a" * 300, "a" * 301, "300 characters"),
            ({"x": nested(9)}, {"x": nested(10)}, "9 levels"),
            ({"stopping_strings": ["x"] * 2}, {"stopping_strings": ["x"] * 3}, "2 items"),
        ):
            good, bad = (
                textgen(socket, frame if isinstance(frame, str) else {"prompt": "a"} | frame)[1]
                for frame in (within, past)
            )
            assert good is None and message in bad
    with server.socket("/") as socket:
        assert exllama(socket, "echo", x=nested(9)) == [{}]
        assert "9 levels" in exllama(socket, "echo", x=nested(10))[0]["error"]


def test_over_grpc(server):
    for change, status in (
        ({"message": [TURN] * 3, "x": nested(9), "gen_conf": {"stop_strings": ["x"] * 2}}, 200),
        ({"message": [TURN] * 4}, 400),
        ({"x": nested(10)}, 400),
        ({"gen_conf": {"stop_strings": ["x"] * 3}}, 400),
        ({"x": "a" * 2000}, 413),
    ):
        server.take_finished()
        server.jina({"message": [TURN]} | change, request_id="grpc")
        assert [ending for _, ending in server.take_finished()] == [status]


def test_images_and_pixels(tmp_path):
    tiny_vision_model(tmp_path, "llava")
    encoder = Encoder(replace(spec_for(tmp_path), limits=Limits(images=2, image_pixels=20)))

    def encode(*images):
        parts = [{"type": "image", "url": data_url(encoded(image))} for image in images]
        return encoder.encode(Chat([{"role": "user", "content": parts}]))

    assert len(encode(picture(0), picture(1)).media["pixel_values"]) == 2
    with pytest.raises(RequestError, match="at most 2 images"):
        encode(*[picture(0)] * 3)
    with pytest.raises(RequestError, match="more than 20 pixels"):
        encode(picture(0).resize((7, 3)))


def test_usage_counts_each_prompt_once_and_every_answer(server):
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    lines = server.post(COMPLETIONS, {"prompt": [[5], [5, 6]], "n": 3, **options}).text.split(
        "data: "
    )
    usage = json.loads(lines[-2])["usage"]
    # An answer is a space, a letter and the end token.
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (3, 6 * 3)


def test_a_limit_can_be_raised(tiny_spec):
    with serving(tiny_spec, Scripted(tiny_spec), limits={"n": 130, "stop_strings": 70}) as server:
        server.model.script += ["b"] * 130
        reply = server.post(COMPLETIONS, BODY | {"n": 130, "stop": ["x"] * 70})
        assert len(reply.json()["choices"]) == 130
        refusal = server.post(COMPLETIONS, BODY | {"n": 130, "prompt": ["a"] * 16})
        assert "more than 2048 answers" in refusal.json()["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "item", "most"),
    [
        ("objects", {}, 50_000),
        ("arrays", [], 500_000),
        ("strings", '\\"\\', 500_000),
        ("values", 7, 1_250_000),
    ],
)
def test_a_body_of_very_many_values_is_refused_unparsed_unless_they_are_text(kind, item, most):
    def check(value):
        check_counts(bytearray(json.dumps(value).encode()), Limits())

    check([item] * (most - (kind == "arrays")))
    check([json.dumps([item] * (most + 1))])
    with pytest.raises(RequestError, match=f"more than {most} JSON {kind}"):
        check([item] * (most + 1))
