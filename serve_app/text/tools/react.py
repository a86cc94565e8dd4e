"""Tools for models whose template knows none: described in the prompt, and called the ReAct way."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from serve_app.types import Tool

THOUGHT, FINAL, OBSERVATION = "Thought:", "Final Answer:", "Observation:"

_INSTRUCTIONS = f"""You can use these tools:

{{tools}}

To use a tool, write these lines and stop:
{THOUGHT} why you need it
Action: the tool's name
Action Input: its arguments, as a JSON object

The result comes back in a line that starts with "{OBSERVATION}". When you can answer, write:
{FINAL} your answer"""


def without_tool_messages(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool]
) -> list[dict[str, Any]]:
    """The same conversation in the three plain roles."""
    plain: list[dict[str, Any]] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # as one message, since some templates insist that roles alternate
            lines = [
                piece for result in run for piece in ("\n", OBSERVATION, " ", result["content"])
            ]
            plain.append({"role": "user", "content": _joined(*lines[1:])})
        else:
            plain += map(_without_calls, run)
    if tools:
        # In the first message, whatever its role: not every template has a system role.
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_describe, tools)))
        plain[0]["content"] = _joined(instructions, "\n\n", plain[0]["content"])
    return plain


def _without_calls(message: Mapping[str, Any]) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return dict(message)
    thought = message["content"] or message.get("reasoning_content")
    lines = [f"{THOUGHT} {thought}"] if isinstance(thought, str) else []
    lines += [_action(**call["function"]) for call in calls]
    return {"role": "assistant", "content": "\n".join(lines)}


def _action(name: str, arguments: Any) -> str:
    return f"Action: {name}\nAction Input: {json.dumps(arguments, ensure_ascii=False)}"


def _describe(tool: Tool) -> str:
    schema = json.dumps(tool.parameters or {}, ensure_ascii=False)
    return f"{tool.name}: {tool.description} Arguments: {schema}"


def _joined(*contents: Any) -> Any:
    """One content from several, each a text or a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    lists = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents)
    return [part for parts in lists for part in parts]
