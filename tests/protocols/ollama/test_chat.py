"""/api/chat through Ollama's client, and the framing and options that /api/generate shares."""

import json

import ollama
import pytest
import requests
import torch
import transformers

from serve_app.config import Limits
from serve_app.errors import UnavailableError
from serve_app.protocols import http
from serve_app.protocols.ollama.chat import OllamaChatBody
from serve_app.protocols.ollama.replies import tool_calls
from serve_app.types import CallDelta
from tests.support.local import LocalEngine
from tests.support.models import spec_for
from tests.support.vision import encoded, picture, tiny_vision_model, vision_reference

ASK = [{"role": "user", "content": "Rain?"}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


def weather(city: str) -> str:
    """Today's weather."""


def both_ways(server, text, **options):
    """The whole message. The stream's parts must add up to the same."""
    server.model.script += [text, text]
    whole = server.ollama.chat("m", ASK, **options)
    parts = [*server.ollama.chat("m", ASK, stream=True, **options)]
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    for field in ("content", "thinking"):
        assert "".join(part.message.get(field) or "" for part in parts) == (
            whole.message.get(field) or ""
        )
    calls = [call for part in parts for call in part.message.tool_calls or ()]
    assert calls == (whole.message.tool_calls or [])
    assert (parts[-1].done_reason, parts[-1].eval_count) == (whole.done_reason, whole.eval_count)
    return whole.message


def test_a_stream_is_the_default_and_its_last_line_counts(server):
    server.model.script += ["No\u2028rain"]
    reply = server.post("/api/chat", {"model": "m:latest", "messages": ASK})
    *parts, last = map(json.loads, reply.text.splitlines())
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert "".join(part["message"]["content"] for part in parts) == "No\u2028rain"
    assert (last["model"], last["done"], last["done_reason"]) == ("m:latest", True, "stop")
    assert last["prompt_eval_count"] == len(server.model.jobs[-1].prompt)
    assert last["eval_count"] == len(server.model.tokenizer.encode("No\u2028rain")) + 1
    assert last["total_duration"] > last["prompt_eval_duration"] > 0 < last["eval_duration"]


def test_tool_calls_come_whole_and_go_back(server):
    message = both_ways(server, f"Wait.{CALL % 'Oslo'}\n{CALL % '京都'}", tools=[weather])
    assert "Today's weather." in server.model.prompt
    assert message.content == "Wait."
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
        ("weather", {"city": "Oslo"}),
        ("weather", {"city": "京都"}),
    ]
    server.model.script += ["No."]
    result = {"role": "tool", "tool_name": "weather", "content": "Sunny"}
    server.ollama.chat("m", [*ASK, message, result], tools=[weather])
    assert CALL % "Oslo" in server.model.prompt and "Sunny" in server.model.prompt


def test_results_are_paired_with_their_calls():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "aba"]
    results = [{"role": "tool", "tool_name": name} for name in ("b", "", "a")]
    messages = [{"role": "assistant", "tool_calls": calls}, *results]
    body = OllamaChatBody.model_validate({"messages": messages}, context=Limits())
    turn, *answers = body.chat().messages
    ids = [call["id"] for call in turn["tool_calls"]]
    assert len({*ids}) == 3
    assert [answer["tool_call_id"] for answer in answers] == [ids[1], ids[0], ids[2]]


def test_half_a_call_is_left_out():
    calls = [CallDelta(0, "a", "{}"), CallDelta(1, "b", '{"path": "/tmp')]
    assert [call["function"]["name"] for call in tool_calls(calls)] == ["a"]


def test_thinking_is_apart_and_can_be_switched_off(server):
    message = both_ways(server, "<think>Clouds.</think>Yes.", think=True)
    assert (message.thinking, message.content) == ("Clouds.", "Yes.")
    assert both_ways(server, "Yes.", think=False).thinking is None
    assert server.model.prompt.endswith("<think></think>")


def test_the_assistants_last_message_is_continued(server):
    server.model.script += [" so."]
    server.ollama.chat("m", [*ASK, {"role": "assistant", "content": "I think"}])
    assert server.model.prompt.endswith("I think")


@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ({}, {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "max_tokens": None}),
        ({"num_predict": -1, "num_ctx": 8, "num_gpu": 0}, {"max_tokens": None}),
        ({"num_predict": 7.0, "seed": 0, "min_p": 0.5}, {"max_tokens": 7, "seed": 0, "min_p": 0.5}),
        ({"repeat_penalty": 1.5, "stop": ["x"]}, {"repetition_penalty": 1.5, "stop": ["x"]}),
        ({"repeat_penalty": 1.5, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"temperature": 0, "presence_penalty": 1}, {"temperature": 0, "presence_penalty": 1}),
    ],
)
def test_options(server, options, sampling):
    both_ways(server, "a", options=options)
    assert vars(server.model.jobs[-1].sampling).items() >= sampling.items()


def test_a_seed_of_minus_one_is_random(server):
    both_ways(server, "a", options={"seed": -1})
    assert len({job.sampling.seed for job in server.model.jobs[-2:]}) == 2


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"model": "embedder"}, 400, "can only embed"),
        ({"format": "xml"}, 400, "'format'"),
        ({"format": {"type": "nothing"}}, 400, "'format'"),
        ({"options": {"mirostat": 2}}, 400, "mirostat"),
        ({"options": {"top_p": "high"}}, 400, "'options.top_p'"),
        ({"keep_alive": "soon"}, 400, "'keep_alive'"),
        ({"messages": [{"role": "user", "content": "a " * 3000}]}, 400, "context length"),
        ({"messages": [{"role": "user", "images": ["AAAA"]}]}, 400, "image"),
    ],
)
def test_refusals(server, fields, status, words):
    reply = server.post("/api/chat", {"model": "m", "messages": ASK} | fields)
    assert (reply.status_code, [*reply.json()]) == (status, ["error"])
    assert words in reply.json()["error"]


def test_an_error_in_mid_stream(server):
    server.model.script += ["So far", UnavailableError("It is gone.")]
    parts = server.ollama.chat("m", ASK, stream=True)
    assert next(parts).message.content == "So"
    with pytest.raises(ollama.ResponseError, match="It is gone"):
        list(parts)


def test_silence_is_filled_with_lines_that_the_client_can_read(server, monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_S", 0.01)
    server.model.script += ["", ...]
    parts = server.ollama.chat("m", ASK, stream=True)
    assert [(part := next(parts)).message.content, part.done] == ["", False]
    parts.close()


def test_keys_and_unknown_routes_get_ollamas_errors(serve_ollama, tiny_spec, tmp_path):
    (tmp_path / "keys").write_text("k" * 20)
    with serve_ollama(tiny_spec, api_keys_file=str(tmp_path / "keys")) as server:
        with pytest.raises(ollama.ResponseError, match="API key"):
            server.ollama.list()
        assert requests.head(server.url, timeout=30).ok
        keyed = ollama.Client(server.url, headers={"Authorization": "Bearer " + "k" * 20})
        with pytest.raises(ollama.ResponseError, match=r"^Not Found: POST /api/copy"):
            keyed.copy("m", "n")


def test_format_and_logprobs_on_a_real_engine(serve_ollama, tiny_spec):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    greedy = {"temperature": 0, "num_predict": 1}
    with serve_ollama(tiny_spec, LocalEngine(tiny_spec)) as server:
        assert json.loads(server.ollama.chat("m", ASK, format=schema).message.content) == {"a": 7}
        assert server.ollama.chat("m", ASK, format="json", options=greedy).message.content == "{"
        reply = server.ollama.chat("m", ASK, options=greedy, logprobs=True, top_logprobs=3)
        prompt = torch.tensor([server.model.jobs[-1].prompt])
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_spec.files.folder())
    want = model(prompt).logits[0, -1].log_softmax(-1).topk(3).values.tolist()
    [token] = reply.logprobs
    assert reply.done_reason == "length"
    assert token.logprob == pytest.approx(want[0], abs=1e-3)
    assert [other.logprob for other in token.top_logprobs] == pytest.approx(want, abs=1e-3)


def test_images(serve_ollama, tmp_path):
    model, processor = tiny_vision_model(tmp_path, "llava")
    images = [picture(1), picture(2)]
    length, tokens = vision_reference(model, processor, images, 6)
    spec, files = spec_for(tmp_path, name="m"), [encoded(image) for image in images]
    options = {"temperature": 0, "num_predict": 6}
    with serve_ollama(spec, LocalEngine(spec)) as server:
        message = {"role": "user", "content": "is", "images": files}
        chat = server.ollama.chat("m", [message], options=options)
        generated = server.ollama.generate("m", "is", images=files, options=options)
        assert "vision" in server.ollama.show("m").capabilities
    assert chat.prompt_eval_count == length
    want = processor.decode(tokens, skip_special_tokens=True)
    assert chat.message.content == generated.response == want
