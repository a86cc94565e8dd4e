"""Tools, calls and results as the text of messages, for templates that do not write them."""

import json
import secrets
from collections.abc import Collection, Sequence
from itertools import groupby
from string import Template
from typing import Any

from serve_app.markup.syntax import ToolFormat
from serve_app.markup.writer import CallWriter
from serve_app.text.prompt.messages import Content, Message, joined, without
from serve_app.types import Tool


class ToolText:
    """Writes one tool format into messages.

    A control token in a message is encoded as plain text, so that no client can forge one. The
    format's own get past that with a secret inside them, which the template then takes out.
    """

    def __init__(self, format: ToolFormat, marks: Collection[str]) -> None:
        self.format = format
        self._marks = marks
        self._secret = secrets.token_hex(16)
        self._writer = CallWriter(self._own)

    def wrapped(self, template: str) -> str:
        """The template for messages that hold this text."""
        if not self._marks:
            return template
        # transformers takes the tokens that a template mentions for control tokens.
        mention = f"{{% if false %}}{' '.join(self._marks)}{{% endif %}}"
        opening = f'{{% filter replace("{self._secret}", "") %}}\n'
        return mention + opening + template.removesuffix("\n") + "{% endfilter %}"

    def without_secret(self, text: str) -> str:
        """For text that a client may see, such as a template's error that quotes a message."""
        return text.replace(self._secret, "")

    def with_instructions(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        definitions = [definition(tool) for tool in tools]
        example = [("tool_name", {"parameter": "value"})]
        instructions = Template(self._own(self.format.instructions)).substitute(
            tools=_json(definitions),
            functions=_json([one["function"] for one in definitions]),
            tool_lines="\n".join(map(_line, tools)),
            example=self._writer.calls(self.format.syntaxes[0], example),
        )
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": joined(first["content"], instructions)}, *rest]
        return [{"role": "system", "content": instructions}, *messages]

    def calls_as_text(self, messages: list[Message]) -> list[Message]:
        return [self._with_written_calls(m) if "tool_calls" in m else m for m in messages]

    def results_as_text(self, messages: list[Message]) -> list[Message]:
        changed: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                results = (self._result(message["content"]) for message in run)
                changed.append({"role": "user", "content": joined(*results, between="\n")})
            else:
                changed += run
        return changed

    def _with_written_calls(self, message: Message) -> Message:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = [(function["name"], function["arguments"]) for function in functions]
        written = self._writer.calls(self.format.syntaxes[0], calls)
        thought = ""
        if self.format.thought_label and "reasoning_content" in message:
            thought = f"{self.format.thought_label} {message['reasoning_content']}"
            message = without(message, "reasoning_content")
        content = joined(thought, message["content"], written, between="\n")
        return without(message, "tool_calls") | {"content": content}

    def _result(self, content: Content) -> Content:
        before, _, after = self._own(self.format.result).partition("$result")
        return joined(before, content, after, between="")

    def _own(self, text: str) -> str:
        for mark in self._marks:
            text = text.replace(mark, mark[0] + self._secret + mark[1:])
        return text


def definition(tool: Tool) -> dict[str, Any]:
    """A tool as templates take it."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _line(tool: Tool) -> str:
    return f"{tool.name}: {tool.description} Arguments: {_json(tool.parameters or {})}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
