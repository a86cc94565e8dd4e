"""Schemas, patterns and tool calls as grammars for llguidance."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, gbnf_to_lark, regex_to_lark

from serve_app.errors import RequestError, first_line
from serve_app.text.tools.formats import ToolFormat
from serve_app.types import Constraint, Tool, Tools

MAX_BYTES, MAX_DEPTH, MAX_RULES = 256 << 10, 64, 1000
STACK_BYTES = 256 << 20  # for threads that compile: llguidance recurses along references
# One way to space JSON: left free, small models write blank lines until their tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = r"/(.|\n)*/"


def constraint_grammar(constraint: Constraint) -> str:
    value, field = constraint.value, constraint.field
    _check_size(value, field)
    if constraint.kind == "json":
        return _checked(f"start: {_json(value)}", field)
    if constraint.kind == "choice":
        return _checked(f"start: {' | '.join(map(_quoted, value))}", field)
    if constraint.kind == "regex":
        return _checked(f"start: /{regex_to_lark(value, 'dw')}/", field)
    try:
        lark = gbnf_to_lark.any_to_lark(value)
    except Exception as error:  # its parser has no error class of its own
        raise RequestError(f"Invalid '{field}': {first_line(error)}", field) from None
    return _checked(lark, field)


def tools_grammar(
    tools: Tools, format: ToolFormat, tokens: Mapping[str, int], otherwise: Constraint | None
) -> str:
    """Required calls, from after their opening; or an answer that may or may not be calls."""

    def spell(text: str) -> str:
        """A grammar names a token that was added whole by its number."""
        markers = [re.escape(marker) for marker in format.markers if marker in tokens]
        parts = re.split(f"({'|'.join(markers)})", text) if markers else [text]
        return " ".join(
            f"<[{tokens[p]}]>" if i % 2 else _quoted(p) for i, p in enumerate(parts) if p
        )

    offered = [tool for tool in tools.offered if tools.only in (None, tool.name)]
    _check_size([tool.parameters for tool in offered], "tools")
    forced = tools.choice == "required"
    calls = (
        f"{spell(format.before_name + tool.name + format.before_arguments)} "
        f"{_json(_arguments(tool) if forced or tool.strict else {'type': 'object'})}"
        for tool in offered
    )
    more = f"({spell(format.between)} call)*" if tools.parallel and format.between else ""
    rules = [
        f"call: ({' | '.join(calls)}) {spell(format.after_arguments)}",
        f"calls: {spell(format.first)} call {more} {spell(format.closing)}",
    ]
    opening = "" if format.bare else spell(format.opening)
    if forced:
        rules.append("start: calls")
    elif otherwise:
        if otherwise.kind != "json":
            raise RequestError(f"'{otherwise.field}' cannot be used with 'tools'.", otherwise.field)
        constraint_grammar(otherwise)  # so that its faults are reported under its own name
        rules.append(f"start: {_json(otherwise.value)} | {opening} calls")
    elif format.bare:
        rules.append(r"start: /\s*([^{\s](.|\n)*)?/ | calls")
    elif format.opening in tokens:
        rules += [f"start: TEXT | TEXT {opening} calls", f"TEXT: {_ANY_TEXT}"]
    else:
        rules += ["start: TEXT | lead calls", f"lead[lazy]: TEXT {opening}", f"TEXT: {_ANY_TEXT}"]
    return _checked("\n".join(rules), "tools")


def _arguments(tool: Tool) -> Mapping[str, Any]:
    # Unlisted arguments are valid by the schema's default, but no function takes them.
    schema = {"type": "object", **(tool.parameters or {})}
    closed = schema.get("properties") is not None or len(schema) == 1
    return {"additionalProperties": False, **schema} if closed else schema


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _check_size(value: Any, field: str) -> None:
    if len(json.dumps(value)) > MAX_BYTES:
        raise RequestError(f"'{field}' is larger than {MAX_BYTES} bytes.", field)
    if is_deeper(value, MAX_DEPTH):
        raise RequestError(f"'{field}' is nested deeper than {MAX_DEPTH} levels.", field)


def is_deeper(value: Any, levels: int) -> bool:
    """Whether some part of a JSON value is inside `levels` arrays and objects."""
    level = [value]
    for _ in range(levels):
        nested = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        level = [child for children in nested for child in children]
    return bool(level)


def _checked(lark: str, field: str) -> str:
    if lark.count("$ref") + lark.count("\n") > MAX_RULES:
        raise RequestError(f"'{field}' has more than {MAX_RULES} lines or references.", field)
    # Forcing would work out all text that must follow, at every token, on the engine's thread.
    grammar = LLMatcher.grammar_from_lark(lark + '\n%llguidance {"no_forcing": true}')
    if problem := LLMatcher.validate_grammar(grammar):
        raise RequestError(f"Invalid '{field}': {problem.splitlines()[0][:300]}", field)
    return grammar
