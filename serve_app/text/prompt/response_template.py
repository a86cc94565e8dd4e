"""Formats from a checkpoint's `response_template`, which tells transformers how to read answers.

It cannot constrain or write a call, and its parser yields no arguments until a call has ended. So
it serves as a judge here: a format is the checkpoint's if a call written in it parses back.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from serve_app.markup.notations import GEMMA, JSON, KEYWORDS, Notation, tags
from serve_app.markup.syntax import CallSyntax, ReasoningFormat, ToolFormat
from serve_app.markup.tool_formats import (
    JSON_CALL,
    LLAMA_CALL,
    PYTHON_CALL,
    TOOL_FORMATS,
    listed,
)
from serve_app.markup.writer import CallWriter

_CALLS = [("probe", {"first": "a b", "second": "c"})]
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def stated_tool_format(tokenizer: Any, likeliest: ToolFormat) -> ToolFormat | None:
    if not (field := _fields(tokenizer).get("tool_calls")):
        return None
    derived = [ToolFormat("response_template", (), (syntax,)) for syntax in _guesses(field)]
    for format in (likeliest, *TOOL_FORMATS.values(), *derived):
        if _parses_back(tokenizer, format.syntaxes[0]):
            return format
    return None


def stated_reasoning_format(
    tokenizer: Any, likeliest: ReasoningFormat | None
) -> ReasoningFormat | None:
    fields = _fields(tokenizer)
    field: dict[str, Any] = next((fields[name] for name in _REASONING_FIELDS if name in fields), {})
    opening = _anchor(field, "open").strip()
    closing = _anchor(field, "close").strip()
    if not opening or not closing or (likeliest and likeliest.closing in closing):
        return likeliest
    return ReasoningFormat((), opening, closing)


def _fields(tokenizer: Any) -> dict[str, Any]:
    template = getattr(tokenizer, "response_template", None)
    fields = template.get("fields") if isinstance(template, dict) else None
    if not isinstance(fields, dict):
        return {}
    return {name: field for name, field in fields.items() if isinstance(field, dict)}


def _parses_back(tokenizer: Any, syntax: CallSyntax) -> bool:
    try:
        message = tokenizer.parse_response(CallWriter().calls(syntax, _CALLS), prefix="")
        functions = [call.get("function", call) for call in message["tool_calls"]]
        return [(function["name"], function["arguments"]) for function in functions] == _CALLS
    except Exception:  # text in another format fails in any of the parser's parts
        return False


def _guesses(field: Mapping[str, Any]) -> Iterator[CallSyntax]:
    """The field's own marks, around each kind of call that is known."""
    opening = _anchor(field, "open")
    closing = _anchor(field, "close")
    if not (trigger := opening.partition("$name")[0].strip()):
        return
    if "$name" in opening:
        for notation in (JSON, GEMMA):
            yield CallSyntax(f"{opening}$arguments{closing}", trigger, notation=notation)
        if tagged := _tags(field, closing):
            yield CallSyntax(f"{opening}$arguments", trigger, notation=tagged)
        return
    for call in (JSON_CALL, LLAMA_CALL):
        yield CallSyntax(opening + call + closing, trigger)
        yield listed(call, trigger, closing)
    yield listed(PYTHON_CALL, trigger, closing, notation=KEYWORDS)


def _tags(field: Mapping[str, Any], closing: str) -> Notation | None:
    pattern = (field.get("content_args") or {}).get("tag_pattern", "")
    found = re.fullmatch(r"(.+)\$key(.+)\$value(.+)", _example(pattern), re.DOTALL)
    return tags(found[1], found[2], found[3], closing) if found and closing else None


def _anchor(field: Mapping[str, Any], side: str) -> str:
    """A text that opens or closes a field, with `$name` where a pattern captures the name."""
    stated = field.get(side) or _example(field.get(f"{side}_pattern", ""))
    return str(stated[0] if isinstance(stated, list) else stated)


def _example(pattern: str) -> str:
    """A text that a simple pattern matches, with `$group` for each of its named groups."""
    text = re.sub(r"\\s[*?]", "", pattern).replace(r"\s+", " ").replace(r"\n", "\n")
    text = re.sub(r"\(\?P<(\w+)>[^)]*\)", r"$\1", text)
    return re.sub(r"\\(.)", r"\1", text)
