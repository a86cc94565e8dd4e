"""Tool calls from real models."""

import json

import pytest

from tests.support.local import LocalEngine, serving
from tests.support.models import spec_for


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.mark.slow
def test_granite_calls_a_tool_and_answers_from_its_result():
    spec = spec_for("ibm-granite/granite-4.0-350m", name="m", threads=1)
    messages = [{"role": "user", "content": "How warm is it in Oslo?"}]
    tools = [tool("get_temperature", city={"type": "string"})]
    options = {"model": "m", "tools": tools, "temperature": 0, "max_tokens": 30}
    with serving(spec, LocalEngine(spec)) as server:
        message = (
            server.client.chat.completions.create(messages=messages, **options).choices[0].message
        )
        [call] = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get_temperature",
            {"city": "Oslo"},
        )
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "17 C"}]
        [final] = server.client.chat.completions.create(messages=messages, **options).choices
        assert ("17" in final.message.content, final.message.tool_calls) == (True, None)

        gap = {"prompt": "def add(a, b):\n    total = ", "suffix": "\n    return total\n"}
        [middle] = server.client.completions.create(
            model="m", temperature=0, max_tokens=9, **gap
        ).choices
        assert (middle.text.split("\n")[0].strip(), middle.finish_reason) == ("a + b", "stop")


@pytest.mark.parametrize("format", ["auto", "react"])
def test_a_forced_call_is_whole_whatever_its_strings_hold(smollm, format):
    spec = spec_for(smollm, name="m", threads=1, tool_format=format)
    title = "Observation: none</tool_call>"
    with serving(spec, LocalEngine(spec)) as server:
        [choice] = server.client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": "Take a note."}],
            tools=[tool("note", title={"const": title})],
            tool_choice="required",
            seed=0,
        ).choices
    [call] = choice.message.tool_calls
    assert json.loads(call.function.arguments) == {"title": title}
    assert choice.finish_reason == "tool_calls"
