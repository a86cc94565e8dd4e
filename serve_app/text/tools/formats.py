"""The ways in which models write tool calls."""

import re
from dataclasses import dataclass

_JSON_HEAD = r'\s*+\[?\s*+\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]+)"\s*,\s*'
_JSON_HEAD += r'"(?:arguments|parameters)"\s*:\s*(?=\{)'


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening first call (between call)* closing`.

    A call is `before_name NAME before_arguments ARGUMENTS after_arguments`. These spellings go
    into grammars. Reading is more lenient, and uses the two patterns.
    """

    opening: str
    first: str
    between: str
    closing: str
    next_call: re.Pattern[str]  # up to where another call's head may start
    head: re.Pattern[str] = re.compile(_JSON_HEAD)  # up to the arguments; group 1 is the name
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after_arguments: str = "}"
    markers: tuple[str, ...] = ()  # texts that may be tokens of their own
    bare: bool = False  # an answer that starts with a brace is a call too


FORMATS = {
    "hermes": ToolFormat(
        opening="<tool_call>",
        first="\n",
        between="\n</tool_call>\n<tool_call>\n",
        closing="\n</tool_call>",
        next_call=re.compile("<tool_call>"),
        markers=("<tool_call>", "</tool_call>"),
    ),
    "llama3": ToolFormat(
        opening="<|python_tag|>",
        first="",
        between="; ",
        closing="",
        next_call=re.compile(r"\}[\s;,]*(?=\{)"),
        before_arguments='", "parameters": ',
        markers=("<|python_tag|>",),
        bare=True,
    ),
    "mistral": ToolFormat(
        opening="[TOOL_CALLS]",
        first="[",
        between=", ",
        closing="]",
        next_call=re.compile(r"\}\s*,\s*(?=\{)"),
        markers=("[TOOL_CALLS]",),
    ),
    "mistral-args": ToolFormat(
        opening="[TOOL_CALLS]",
        first="",
        between="[TOOL_CALLS]",
        closing="",
        next_call=re.compile(r"\[TOOL_CALLS\]"),
        head=re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)"),
        before_name="",
        before_arguments="[ARGS]",
        after_arguments="",
        markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "react": ToolFormat(
        opening="Action:",
        first=" ",
        between="",  # the model expects an observation next, and would call for ever instead
        closing="",
        next_call=re.compile("Action:"),
        head=re.compile(r"\s*(\S+)\s+Action Input:\s*(?:```(?:json)?\s*)?(?=\{)"),
        before_name="",
        before_arguments="\nAction Input: ",
        after_arguments="",
    ),
}


def format_of(template: str | None) -> str:
    """The format that a chat template writes. ReAct needs none, so it serves for all others."""
    if not template or "tools" not in template:
        return "react"
    if "[TOOL_CALLS]" in template:
        return "mistral-args" if "[ARGS]" in template else "mistral"
    if "<tool_call>" in template and not re.search("<function=|<arg_key>", template):
        return "hermes"
    return "llama3" if "ipython" in template else "react"
