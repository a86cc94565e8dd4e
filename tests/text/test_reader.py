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
