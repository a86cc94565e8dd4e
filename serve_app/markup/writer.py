"""Tool calls as a model would have written them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from serve_app.markup.notations import Notation
from serve_app.markup.syntax import CallSyntax


class CallWriter:
    """Writes calls. `own` gets the format's own text, and never a name or a value."""

    def __init__(self, own: Callable[[str], str] = str) -> None:
        self._own = own

    def calls(self, syntax: CallSyntax, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        own = self._own
        written = (
            own(syntax.before_name)
            + name
            + own(syntax.before_arguments.replace("$id", ""))
            + self._mapping(arguments, syntax.notation)
            + own(syntax.after_arguments.replace("$id", ""))
            for name, arguments in calls
        )
        separator = "\n" if syntax.separator is None else own(syntax.separator)
        return own(syntax.opening) + separator.join(written) + own(syntax.closing)

    def value(self, value: Any, notation: Notation) -> str:
        if isinstance(value, str):
            return self._string(value, notation)
        if isinstance(value, Mapping):
            return self._mapping(value, notation.inner)
        if isinstance(value, list):
            items = (self.value(item, notation.inner) for item in value)
            return f"[{notation.inner.separator.join(items)}]"
        if isinstance(value, bool):
            return notation.true if value else notation.false
        return notation.null if value is None else json.dumps(value)

    def _mapping(self, mapping: Mapping[str, Any], notation: Notation) -> str:
        own = self._own
        members = (
            own(notation.before_key)
            + (self._string(key, notation) if notation.quoted_keys else key)
            + own(notation.before_value)
            + self.value(value, notation)
            + own(notation.after_value)
            for key, value in mapping.items()
        )
        return own(notation.opening) + notation.separator.join(members) + own(notation.closing)

    def _string(self, text: str, notation: Notation) -> str:
        if notation.escapes:
            return json.dumps(text, ensure_ascii=False)
        quote = self._own(notation.quotes[0]) if notation.quotes else ""
        return quote + text + quote
