"""Requests in the shapes that Codex CLI and Claude Code send."""

import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from serve_app.errors import UnavailableError
from serve_app.protocols import http
from tests.support.local import LocalEngine, Scripted, serving
from tests.support.models import spec_for, tiny_model
from tests.support.stand_ins import VOCABULARY, save_stand_in
from tests.support.vision import data_url, encoded, picture

# As strict as the strictest real ones: one system message at the start, and then turns in turn.
TEMPLATE = """{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}
{% if m.role != 'tool' and loop.previtem and loop.previtem.role == m.role %}
{{ raise_exception('roles must alternate') }}{% endif %}
{% if loop.first and tools %}Tools: {{ tools | tojson }}
{% endif %}
{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content }}{% for c in m.tool_calls %}
<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}

{% endfor %}assistant: """
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
PATCH = '*** Begin Patch\n+"é🙂"\n*** End Patch'
IMAGE = data_url(encoded(picture(0)))


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m")
    end = save_stand_in(folder, TEMPLATE, marks=TEMPLATE).eos_token_id
    tiny_model(folder, vocab_size=VOCABULARY, max_position_embeddings=8192, eos_token_id=end)
    return spec_for(folder, name="m", threads=1)


@pytest.fixture(scope="module")
def server(spec):
    with serving(spec, Scripted(spec)) as server:
        yield server


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def events(reply):
    assert reply.status_code == 200, reply.text
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]


def error_of(reply):
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


def said(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": "msg_1", "role": role, "content": content}


def function(name):
    return {"type": "function", "name": name, "strict": False, "parameters": COMMAND}


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
CODEX = {
    "stream": True,
    "input": [
        said("developer", "You write code."),
        said("developer", "Skills: none.", "Sandbox: strict."),
        said("user", "Folder: /project"),
        said("user", "Fix it."),
    ],
    "tools": [
        function("shell"),
        {
            "type": "namespace",
            "name": "team",
            "description": "Helpers",
            "tools": [function("shell")],
        },
        {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "1",
}


def test_codex_calls_each_kind_of_tool_and_sends_it_all_back(server):
    calls = [
        call("shell", cmd="ls"),
        call("team__shell", cmd="id"),
        call("apply_patch", input=PATCH),
    ]
    server.model.script += ["<think>Look first.</think>" + "\n".join(calls), "Done."]
    stream = events(server.post("/v1/responses", CODEX))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    first_prompt = server.model.prompt
    assert "You write code.\n\nSkills: none.\nSandbox: strict." in first_prompt
    assert "Folder: /project\n\nFix it." in first_prompt
    assert ("start: hunk+" in first_prompt, "web_search" in first_prompt) == (True, False)

    items = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert [(item["type"], item.get("namespace"), item.get("name")) for item in items] == [
        ("reasoning", None, None),
        ("function_call", None, "shell"),
        ("function_call", "team", "shell"),
        ("custom_tool_call", None, "apply_patch"),
    ]
    pieces = [e["delta"] for e in stream if e["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(pieces) == items[3]["input"] == PATCH
    assert len(pieces) > 1

    outputs = [
        "a.py",
        [{"type": "input_image", "image_url": IMAGE}, {"type": "input_file", "file_id": "f"}],
        "Patched.",
    ]
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": output}
        for item, output in zip(items[1:], outputs, strict=True)
    ]
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    history = [*CODEX["input"], searched, *items, *results]
    final = events(server.post("/v1/responses", CODEX | {"input": history}))[-1]
    assert final["response"]["output"][0]["content"][0]["text"] == "Done."
    assert server.model.prompt.startswith(first_prompt + "<think>Look first.</think>")
    rest = server.model.prompt.removeprefix(first_prompt)
    for text in ("team__shell", "Begin Patch", "a.py", "An image", "input_file", "Patched."):
        assert text in rest


def test_codex_hears_of_a_failure_in_mid_stream(server):
    server.model.script += ["Some text", UnavailableError("It has gone.")]
    last = events(server.post("/v1/responses", CODEX))[-1]
    TypeAdapter(ResponseStreamEvent).validate_python(last)
    assert (last["type"], last["response"]["error"]["message"]) == (
        "response.failed",
        "It has gone.",
    )


@pytest.mark.parametrize(
    ("path", "body", "kinds"),
    [
        ("/v1/responses", {"input": "a"}, ["response.created", *["response.in_progress"] * 2]),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}]}, ["ping"] * 3),
    ],
)
def test_a_waiting_client_gets_real_events(server, monkeypatch, path, body, kinds):
    monkeypatch.setattr(http, "KEEP_ALIVE_S", 0.01)
    server.model.script += ["", ...]
    with server.post(path, body | {"stream": True, "max_tokens": 9}, stream=True) as reply:
        lines = (line[7:].decode() for line in reply.iter_lines() if line.startswith(b"event: "))
        assert [next(lines) for _ in kinds] == kinds


ASK = [{"role": "user", "content": "Go."}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("path", "tool", "choice", "kind"),
    [
        ("/v1/responses", {"type": "web_search"}, {"type": "web_search"}, "web_search"),
        ("/v1/responses", {"type": "web_search"}, "required", "web_search"),
        ("/v1/chat/completions", {"type": "web_search"}, "required", "web_search"),
        ("/v1/messages", SEARCH, {"type": "tool", "name": "web_search"}, SEARCH["type"]),
    ],
)
def test_a_hosted_tool_is_skipped_unless_it_is_forced(server, path, tool, choice, kind):
    body = {"input": ASK, "messages": ASK, "max_tokens": 9, "tools": [tool]}
    server.model.script += ["Yes."]
    assert server.post(path, body).status_code == 200
    assert f"type '{kind}'" in error_of(server.post(path, body | {"tool_choice": choice}))


def test_a_refusal_names_its_cause(server):
    for change, cause in (
        ({"input": [{"type": "item_reference", "id": "a"}]}, "items of type 'item_reference'"),
        ({"tools": [{"type": "function"}]}, "'tools[0].name': Field required"),
    ):
        assert cause in error_of(server.post("/v1/responses", CODEX | change))
    attached = [{"role": "user", "content": [PDF]}]
    assert "'document'" in error_of(server.post("/v1/messages", claude_code(0, *attached)))


def test_a_chat_result_with_an_unknown_part_and_reasoning_by_its_other_name(server):
    past = {"id": "1", "type": "function", "function": {"name": "shell", "arguments": "{broken"}}
    messages = [
        *ASK,
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "input_audio"}]},
    ]
    server.model.script += ["Yes."]
    assert server.post("/v1/chat/completions", {"messages": messages}).status_code == 200
    assert all(text in server.model.prompt for text in ("Hm.", "{broken", "input_audio"))


PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def claude_code(number, *more):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **COMMAND}
    return {
        "stream": True,
        "max_tokens": 32000,
        "system": [
            text(f"x-anthropic-billing-header: cc_version=2; cch={number};"),
            text("You write code. " * 100),
        ],
        "messages": [
            {"role": "user", "content": [text("A reminder."), text("Fix it.")]},
            {"role": "system", "content": [text("Folder: /project")]},
            *more,
        ],
        "tools": [
            {"name": "Bash", "input_schema": schema},
            {"name": "clock", "input_schema": {"type": "object"}, "defer_loading": True},
        ],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "1"},
    }


def round_trip(*content, **result):
    used = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {"cmd": "ls"}}
    thought = {"type": "thinking", "thinking": "Look first.", "signature": ""}
    returned = {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **result}
    return {"role": "assistant", "content": [thought, used]}, {
        "role": "user",
        "content": [returned],
    }


def test_claude_codes_blocks_all_reach_the_model(server):
    image = {"type": "image", "source": {"type": "base64", "data": IMAGE.partition(",")[2]}}
    notes = {"type": "document", "source": {"type": "text", "data": "Plain notes."}}
    reference = {"type": "tool_reference", "tool_name": "clock"}
    turns = round_trip(text("No such file."), image, PDF, notes, reference, is_error=True)
    lamp = {"type": "tool_definition", "definition": {"name": "lamp", "input_schema": COMMAND}}
    addition = {"role": "system", "content": [{"type": "tool_addition", "tool": lamp}]}
    server.model.script += [call("lamp", cmd="on")]
    stream = events(server.post("/v1/messages", claude_code(0, *turns, addition)))
    assert stream[1]["content_block"]["name"] == "lamp"
    assert "billing" not in server.model.prompt
    for words in (
        *("Fix it.\n\nFolder: /project", "<think>Look first.</think>", "Error:\nNo such file."),
        *("An image", "type document", "Plain notes.", "clock is available", "lamp is available"),
    ):
        assert words in server.model.prompt


def test_claude_codes_second_request_comes_from_the_cache(spec):
    with serving(spec, LocalEngine(spec)) as server:
        requests = claude_code(1), claude_code(2, *round_trip(text("a.py")))
        first, second = (
            events(server.post("/v1/messages", body | {"max_tokens": 1}))[-2]["usage"]
            for body in requests
        )
    cached = second["cache_read_input_tokens"]
    assert first["cache_read_input_tokens"] == 0
    assert cached / (cached + second["input_tokens"]) > 0.9


@pytest.mark.parametrize("size", [9_000, 900_000])
def test_claude_code_is_told_in_its_own_words_of_a_full_context(server, size):
    reply = server.post("/v1/messages", claude_code(0, *round_trip(text("z" * size))))
    words = error_of(reply).split()
    assert words[:4] + words[5:9] == [
        *["prompt", "is", "too", "long:", "tokens", ">", "8191", "maximum."]
    ]
    assert int(words[4]) > 8191


def test_status_names_the_tool_format(server):
    assert server.get("/status").json()["models"]["m"]["tool_format"] == "hermes"
