import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.text.reader import Reader
from serve_app.text.tools.formats import FORMATS
from serve_app.types import Delta, Markup


def read(format, *pieces):
    reader, whole = Reader(Markup(format, ["f"], reasons=True)), Delta()
    for piece in pieces:
        reader.push(piece, delta := Delta())
        whole.extend(delta)
    reader.finish(delta := Delta(finish_reason="stop"))
    whole.extend(delta)
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]


@pytest.mark.parametrize(
    ("format", "text", "want"),
    [
        (None, " a <think> b ", ("", " a <think> b ", [])),
        (None, "<thi", ("", "<thi", [])),
        (None, "<think>cut sh", ("cut sh", "", [])),
        ("hermes", "a <tool_", ("", "a <tool_", [])),
        ("hermes", '<tool_call>{"arguments": {"a":1}, "name": "f"}', ("", "", [("f", '{"a": 1}')])),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", "{}")])),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{}"}', ("", "", [("f", "{}")])),
        ("llama3", '<|python_tag|>{"name":"f","parameters":{}}', ("", "", [("f", "{}")])),
        ("llama3", '{"answer": 4}', ("", '{"answer": 4}', [])),
        (
            "react",
            "Thought: hm\nAction: f\nAction Input: ```json\n{}\n```",
            ("hm", "", [("f", "{}")]),
        ),
        ("react", "Thought: hm\nAction: f\nAction Input: None\n", ("hm", "", [("f", "{}")])),
        ("react", "Thought: hm\nFinal Answer: 4", ("hm", "4", [])),
        ("react", "Final Answer: x. Observation: y", ("", "x. Observation: y", [])),
        ("react", "I see.\nFinal Answer: 4", ("", "I see.\n4", [])),
        ("react", "Action: f\nObservation: a\nAction: f", ("", "", [("f", "{}")])),
        ("react", "Thought: it is 4", ("", "it is 4", [])),
    ],
)
def test_what_models_really_write(format, text, want):
    assert read(format, text) == read(format, *text) == want


FRAGMENTS = [
    *(" ", "\n", "a", "f", "{", "}", '"', "\\", ", ", "[", "<think>", "</think>", "<", "Thought:"),
    *(
        "Final Answer:",
        " f\nAction Input: ",
        '{"name": "f", "arguments": {',
        "f[ARGS]{",
        "Observation:",
        "Action:",
    ),
    *("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"),
]


@settings(max_examples=600)
@given(st.sampled_from([None, *FORMATS]), st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_how_the_text_is_cut_changes_nothing(format, fragments):
    text = "".join(fragments)
    assert read(format, text) == read(format, *fragments) == read(format, *text)


SPELLINGS = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": @}\n</tool_call>\n' * 2,
    "llama3": '{"name": "f", "parameters": @}; {"name": "f", "parameters": @}',
    "mistral": '[TOOL_CALLS][{"name": "f", "arguments": @}, {"name": "f", "arguments": @}]',
    "mistral-args": "[TOOL_CALLS]f[ARGS]@" * 2,
    "react": "Action: f\nAction Input: @\n" * 2,
}
# ReAct's answer ends at the word Observation, wherever that stands.
words = st.lists(
    st.sampled_from([text for text in FRAGMENTS if text != "Observation:"]), max_size=4
)
values = st.recursive(
    st.none() | st.integers() | words.map("".join),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@given(st.sampled_from([*SPELLINGS]), values, st.sampled_from([None, 1]), st.integers(1, 9))
def test_any_arguments_come_out_as_they_were_written(format, value, indent, size):
    arguments = json.dumps({"a": value}, ensure_ascii=False, indent=indent)
    text = SPELLINGS[format].replace("@", arguments)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert read(format, *pieces) == ("", "", [("f", arguments)] * 2)


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_that_writes_spaces_for_ever_does_not_hang_the_reader(format):
    opening, spaces = FORMATS[format].opening, [" " * 100] * 2000
    assert read(format, opening, *spaces, "!") == ("", f"{opening}{''.join(spaces)}!", [])
