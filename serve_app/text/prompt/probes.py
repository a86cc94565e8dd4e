"""Finding which rewrites a chat template needs, by rendering small conversations with it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from serve_app.markup.syntax import loose_pattern
from serve_app.text.prompt import rewrites
from serve_app.text.prompt.messages import Message
from serve_app.text.prompt.rewrites import Rewrite
from serve_app.text.prompt.tool_text import ToolText, definition
from serve_app.types import Tool

# Takes messages and tool definitions, and raises if the template refuses them.
Render = Callable[[list[Message], list[dict[str, Any]] | None], str]

_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any"}}}
_TOOL = Tool("probe", "probe-description", _PARAMETERS)


class TemplateFit:
    """What one template needs so that any conversation keeps all its text, in order.

    A probe is a conversation with a letter for each message: s system, u user, a assistant,
    t tool result, c a call, C two calls, x text and a call, r reasoning and a call.
    """

    def __init__(self, render: Render, tool_text: ToolText, with_tools: bool) -> None:
        self._render = render
        self._format = tool_text.format
        self._rewrites: list[Rewrite] = []
        # Some templates take `tools` for a list without looking, and others test it against none.
        self.no_tools: list[Any] | None = None if self._text("u", [], None) else []
        self._tools = self.no_tools
        self.lists_tools = with_tools and self._can_list_tools()
        if self.lists_tools:
            self._tools = [definition(_TOOL)]

        # Each rewrite runs before those above it, which mend the shapes that it makes.
        self._mend(["uu", "uaau"], [rewrites.merge_neighbours])
        self._mend(["su", "suau"], [rewrites.first_system_as_user])
        self._mend(["au", "sau", "s"], [rewrites.user_speaks_first])
        as_text = [tool_text.calls_as_text, tool_text.results_as_text]
        if self._format.plain_roles:
            self._rewrites[:0] = as_text
        else:
            self._mend(["uctauct"], [rewrites.short_call_ids], as_text[:1], as_text)
        self._mend(["uctu"], [rewrites.user_text_into_result])
        self._mend(["susaus", "suasu", "sucts"], [rewrites.late_system_as_user])
        self._mend(["uCtt"], [rewrites.one_call_a_turn])
        self._mend(["uxtau"], [rewrites.text_before_calls], [rewrites.text_into_first_result])
        self._mend(["ucu"], [rewrites.answer_every_call])
        self._mend(["uatau", "tu"], [rewrites.lone_results_as_user])

        for last in (
            [],
            [rewrites.reasoning_as_thinking_key],
            [rewrites.reasoning_as_thinking_part],
        ):
            if self._survives("urt", [*self._rewrites, *last]):
                self._rewrites += last
                break

    def rewrite(self, messages: list[Message]) -> list[Message]:
        return _apply(self._rewrites, messages)

    def _can_list_tools(self) -> bool:
        tools = [definition(_TOOL)]
        if self._format.plain_roles or _TOOL.description not in self._text("u", [], tools):
            return False
        # With a format that was chosen by hand, the template would ask for another.
        text = self._text("uct", [rewrites.short_call_ids], tools)
        return _word(1, "call") not in text or bool(re.search(self._call_pattern(), text))

    def _mend(self, probes: Sequence[str], *remedies: Sequence[Rewrite]) -> None:
        """Take the first remedy with which all `probes` survive, if they need one."""
        for remedy in ([], *remedies):
            if all(self._survives(probe, [*remedy, *self._rewrites]) for probe in probes):
                self._rewrites[:0] = remedy
                return

    def _survives(self, probe: str, steps: Sequence[Rewrite]) -> bool:
        text = self._text(probe, steps, self._tools)
        words = _conversation(probe)[1]
        prints_parts_raw = "'type': 'thinking'" in text or '"type": "thinking"' in text
        if prints_parts_raw or not all(word in text for word in words):
            return False
        num_turns_with_calls = sum(letter in "cCxr" for letter in probe)
        if len(re.findall(self._call_pattern(), text)) < num_turns_with_calls:
            return False
        # Calls may change places with their results, but what is said may not.
        places = [text.index(word) for word in words if "call" not in word]
        return places == sorted(places)

    def _call_pattern(self) -> str:
        return "|".join(loose_pattern(f"{one.head} {_TOOL.name}") for one in self._format.syntaxes)

    def _text(self, probe: str, steps: Sequence[Rewrite], tools: list[Any] | None) -> str:
        try:
            return self._render(_apply(steps, _conversation(probe)[0]), tools)
        except Exception:  # a template is a program, and can refuse in any way
            return ""


def _apply(steps: Sequence[Rewrite], messages: list[Message]) -> list[Message]:
    for step in steps:
        messages = step(messages)
    return messages


def _word(index: int, kind: str) -> str:
    return f"probe-{index}-{kind}"


def _conversation(probe: str) -> tuple[list[Message], list[str]]:
    """A probe's messages, and the words in them that its prompt must have."""
    messages: list[Message] = []
    words: list[str] = []
    unanswered: list[str] = []

    def say(kind: str) -> str:
        words.append(_word(len(messages), kind))
        return words[-1]

    def call(kind: str) -> dict[str, Any]:
        unanswered.append(f"call_{len(words)}")
        function = {"name": _TOOL.name, "arguments": {"text": say(kind)}}
        return {"id": unanswered[-1], "type": "function", "function": function}

    for letter in probe:
        role = {"s": "system", "u": "user", "t": "tool"}.get(letter, "assistant")
        message: Message = {"role": role, "content": say("text") if letter in "suatx" else ""}
        if letter in "xr":  # a template may drop reasoning from a turn that is over
            message["reasoning_content"] = say("thought") if letter == "r" else "a thought"
        if letter in "cCxr":
            message["tool_calls"] = (
                [call("call"), call("second-call")] if letter == "C" else [call("call")]
            )
        if letter == "t":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "call_lost"
        messages.append(message)
    return messages, words
