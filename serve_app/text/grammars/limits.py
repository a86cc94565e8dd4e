"""How large a client's schema or grammar may be."""

import json
from typing import Any

from serve_app.text.grammars.lark import GrammarError

MAX_BYTES = 256 << 10
MAX_DEPTH = 64
MAX_RULES = 1000


def check_size(value: Any) -> None:
    text = json.dumps(value)
    if len(text) > MAX_BYTES:
        raise GrammarError(f"it is larger than {MAX_BYTES} bytes")
    if is_deeper(value, MAX_DEPTH):
        raise GrammarError(f"it is nested deeper than {MAX_DEPTH} levels")
    check_rules(text)


def check_rules(source: str) -> None:
    if source.count("$ref") + source.count("\n") > MAX_RULES:
        raise GrammarError(f"it has more than {MAX_RULES} lines or references")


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
