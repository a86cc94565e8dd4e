import json

import openai
import pytest

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("path", "change", "field"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": 5}, "prompt"),
        (COMPLETIONS, {"prompt": [1, True]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": [1, 49152]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt"),
        (COMPLETIONS, {"prompt": [10**30]}, "prompt"),
        (COMPLETIONS, {"prompt": [1] * 2048}, "prompt"),
        (COMPLETIONS, {"prompt": "a " * 3_000_000}, "prompt"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": 1.5}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        (COMPLETIONS, {"temperature": "hot"}, "temperature"),
        (COMPLETIONS, {"temperature": float("nan")}, "temperature"),
        (COMPLETIONS, {"top_p": 1.1}, "top_p"),
        (COMPLETIONS, {"repetition_penalty": 0}, "repetition_penalty"),
        (COMPLETIONS, {"seed": 2**70}, "seed"),
        (COMPLETIONS, {"stop": [1]}, "stop[0]"),
        (COMPLETIONS, {"stop_token_ids": [49152]}, "stop_token_ids"),
        (COMPLETIONS, {"logit_bias": {"49152": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"5": 101}}, "logit_bias.5"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "Hello"}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 3000}]}, "messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_field_is_named_before_any_stream(server, path, change, field):
    body = {"prompt": "Hello", "messages": HELLO, "stream": True} | change
    reply = server.post(path, data=json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        field,
    )
    assert field in error["message"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b'{"prompt": ', 400),
        (b"[]", 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b"[" * 100_000, 400),
        (b"[" + b"{}," * 60_000 + b"0]", 413),
        (b" " * (17 << 20), 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body(server, body, status):
    reply = server.post(COMPLETIONS, data=body)
    assert reply.status_code == status
    assert "request body" in reply.json()["error"]["message"]


def test_the_sdk_raises_the_right_errors(server):
    with pytest.raises(openai.NotFoundError, match="'gpt-4' does not exist") as caught:
        server.client.chat.completions.create(model="gpt-4", messages=HELLO, stream=True)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    both_lengths = r"This model's maximum context length is 200 tokens, but 'prompt' has 250"
    with pytest.raises(openai.BadRequestError, match=both_lengths):
        server.client.completions.create(model="tiny", prompt=[5] * 250, stream=True)


def test_unknown_routes_have_the_same_shape(server):
    assert server.get("/v1/nothing").json()["error"]["message"] == "Not Found: GET /v1/nothing"
    assert server.get(CHAT).status_code == 405


def test_a_request_as_people_write_it_gets_the_same_answer(server):
    clean = {"model": "smollm", "messages": HELLO, "max_tokens": 5, "temperature": 0}
    written = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": None}
        ],
        "max_tokens": 5.0,
        "temperature": 0,
        "stop": None,
        "n": 1,
        "tools": [],
        "user": "unknown fields are ignored",
    }
    raw = json.dumps(written, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    got = server.post(CHAT, data=raw, headers=form).json()
    assert got["choices"] == server.post(CHAT, clean).json()["choices"]
