import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.errors import GenerationError
from serve_app.markup.reasoning_formats import REASONING_FORMATS
from serve_app.markup.tool_formats import TOOL_FORMATS
from serve_app.markup.writer import CallWriter
from serve_app.text.answer.reader import Reader
from serve_app.types import Delta, Markup

TYPES = {"s": {"string"}, "n": {"integer"}, "maybe": {"string", "null"}}
MALFORMED = "malformed"


def read(format, *pieces, reason="stop"):
    reasoning = REASONING_FORMATS[0 if format == "harmony" else -1]
    reader = Reader(Markup(reasoning, TOOL_FORMATS.get(format), {"f": TYPES}))
    whole = Delta()
    try:
        for piece in pieces:
            whole.extend(reader.push(piece))
        whole.extend(reader.finish(reason))
    except GenerationError:
        return MALFORMED
    assert (whole.finish_reason == "tool_calls") == (bool(whole.calls) and reason == "stop")
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]


def only_call(arguments):
    return "", "", [("f", arguments)]


def xml(**values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
TO_F = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}'


@pytest.mark.parametrize(
    ("format", "text", "want"),
    [
        (None, " a <think> b ", ("", " a <think> b ", [])),
        (None, "<thi", ("", "<thi", [])),
        (None, "<think>cut sh", ("cut sh", "", [])),
        (None, "<think>\nhm\n</think>\n\n4", ("hm", "4", [])),
        ("hermes", "a <tool_", ("", "a <tool_", [])),
        ("hermes", '<tool_call>{"name":"f","arguments":{"n":1}}', only_call('{"n": 1}')),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}}</tool', only_call("{}")),
        ("llama3", '<|python_tag|>{"name":"f","parameters":{}}', only_call("{}")),
        ("llama3", '{"type": "function", "name": "f", "parameters": {}}', only_call("{}")),
        ("llama3", '{"answer": 4} [f](x)', ("", '{"answer": 4} [f](x)', [])),
        ("llama4", "[f(n=1, s='it's', x=None)]", only_call('{"n": 1, "s": "it\'s", "x": null}')),
        ("lfm2", r"<|tool_call_start|>[f(s='\'\d\n')]", only_call(r"""{"s": "'\\d\n"}""")),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a1"}]', only_call("{}")),
        ("phi4-mini", '[{"name": "f", "arguments": {}}]', only_call("{}")),
        ("harmony", ANALYSIS + TO_F + "<|call|>", ("hm", "", [("f", '{"n": 1}')])),
        ("harmony", ANALYSIS + "<|channel|>final<|message|>4<|return|>", ("hm", "4", [])),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{TO_F}",
            ("hm", "Wait.", [("f", '{"n": 1}')]),
        ),
        ("qwen3-coder", xml(s=3, n=3, other=3), only_call('{"s": "3", "n": 3, "other": 3}')),
        ("qwen3-coder", xml(maybe=None, s=None), only_call('{"maybe": null, "s": "None"}')),
        ("qwen3-coder", xml(maybe=3, s=" a\n"), only_call('{"maybe": "3", "s": " a\\n"}')),
        ("qwen3-coder", xml(s="a</parameter>b"), only_call('{"s": "a</parameter>b"}')),
        ("react", "Thought: hm\nAction: f\nAction Input: {}", ("hm", "", [("f", "{}")])),
        ("react", "Thought: hm\nFinal Answer: 4", ("hm", "4", [])),
        ("react", "Final Answer: x. Observation: y", ("", "x. Observation: y", [])),
        ("react", "I see.\nFinal Answer: 4", ("", "I see.\n4", [])),
        ("react", "Action: f\nAction Input: {}\nObservation: a\nAction: f", only_call("{}")),
        ("react", "Thought: it is 4", ("", "it is 4", [])),
    ],
)
def test_what_models_really_write(format, text, want):
    assert read(format, text) == read(format, *text) == want


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", '<tool_call>{"name": "g", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"a":1}, "name": "f"}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{}"}'),
        ("glm4.7", "<tool_call>f is a letter"),
        ("react", "Action: None"),
        ("react", "Action: f\nAction Input: Paris"),
    ],
)
def test_a_call_whose_arguments_never_begin_is_text(format, text):
    assert read(format, text) == read(format, *text) == ("", text, [])


@pytest.mark.parametrize(
    "arguments", ['{"s": "a', '{"n": 1', '{"n": 01}', '{"n": 1 "s": ""}', "{,}"]
)
def test_broken_arguments_are_an_error(arguments):
    assert read("react", *f"Action: f\nAction Input: {arguments}") == MALFORMED


def test_a_tagged_value_of_the_wrong_type_is_an_error():
    assert read("qwen3-coder", xml(n="many")) == MALFORMED


def test_arguments_that_the_limit_cuts_short_come_as_far_as_they_got():
    text = 'Action: f\nAction Input: {"s": "a'
    assert read("react", *text, reason="length") == only_call('{"s": "a')


def test_a_long_string_streams_in_every_format():
    for format in TOOL_FORMATS.values():
        text = CallWriter().calls(format.syntaxes[0], [("f", {"s": "so far, and more"})])
        reader = Reader(Markup(None, format, {"f": TYPES}))
        [call] = reader.push(text.partition(", and more")[0]).calls
        assert call.arguments == '{"s": "so far', format.name


MARKS = sorted({text for format in TOOL_FORMATS.values() for text in format.labels})
SYNTAXES = [(name, one) for name, format in TOOL_FORMATS.items() for one in format.syntaxes]
SCRAPS = [" ", "\n", "a", "f", "{", "}", '"', "'", "\\", ", ", "[", ")", "<", "1", "é"]
MARKS += ["<think>", "</think>", "Thought:", "Observation:", "<tool_call>", "</tool_call>"]


@settings(max_examples=300)
@given(st.sampled_from(SYNTAXES), st.data())
def test_any_text_gives_valid_calls_or_none_however_it_is_cut(entry, data):
    format, syntax = entry
    call = CallWriter().calls(syntax, [("f", {"s": "a", "x": [1]})])
    cut = st.integers(0, len(call))
    scraps = st.sampled_from([*SCRAPS, *MARKS, call])
    pieces = data.draw(st.lists(scraps | cut.map(lambda end: call[:end]), max_size=6))
    result = read(format, "".join(pieces))
    assert result == read(format, *pieces) == read(format, *"".join(pieces))
    for _, arguments in [] if result == MALFORMED else result[2]:
        assert isinstance(json.loads(arguments), dict)


strings = st.lists(st.sampled_from(SCRAPS + MARKS), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | strings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from(SYNTAXES), strings, values, st.integers(1, 9))
def test_any_arguments_come_out_as_they_went_in(entry, string, value, size):
    format, syntax = entry
    arguments = {"s": string, "other": [value]}
    text = CallWriter().calls(syntax, [("f", arguments)] * 2)
    _, shown, calls = read(format, *(text[at : at + size] for at in range(0, len(text), size)))
    assert (shown, [json.loads(written) for _, written in calls]) == ("", [arguments] * 2)


@pytest.mark.parametrize(("format", "syntax"), SYNTAXES, ids=[name for name, _ in SYNTAXES])
def test_a_model_that_writes_spaces_for_ever_does_not_hang_the_reader(format, syntax):
    spaces = [" " * 100] * 2000
    assert read(format, syntax.head, *spaces, "!") == ("", f"{syntax.head}{''.join(spaces)}!", [])


def test_a_model_that_opens_lists_for_ever_is_an_error():
    assert read("react", 'Action: f\nAction Input: {"a": ' + "[" * 5000) == MALFORMED
