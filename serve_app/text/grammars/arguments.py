"""A tool's schema as a grammar for its arguments, in any notation.

llguidance compiles schemas for JSON alone, and only with the properties in their listed order. A
model that skipped an optional argument could not come back to it, so mappings are built here.
"""

import json
from typing import Any

from llguidance import regex_to_lark

from serve_app.markup.notations import CONSTANTS, JSON, Notation
from serve_app.markup.writer import CallWriter
from serve_app.text.grammars.lark import (
    ANY_TEXT,
    GrammarError,
    LarkBuilder,
    json_of,
    one_of,
    quoted,
)
from serve_app.text.grammars.schemas import (
    JSON_TYPES,
    Schema,
    dereferenced,
    listed_values,
    resolve,
    stated_types,
)

_MAX_PROPERTIES = 64  # a rule's parameter has a bit for each
_MAPPING_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs"}
_ONLY_IN_JSON = ("allOf", "prefixItems", "patternProperties", "minProperties", "maxProperties")
_STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}


class ArgumentGrammar:
    """Writes the rules for one tool's arguments. Its schema must be one that llguidance takes."""

    def __init__(self, lark: LarkBuilder, root: Schema, strict: bool) -> None:
        self._lark = lark
        self._root = root
        self._root_text = json.dumps(root)
        self._strict = strict

    def arguments(self, notation: Notation) -> str:
        root = self._root
        if notation != JSON:
            if root.keys() & {"anyOf", "oneOf", "enum", "const"}:
                self._cannot_enforce("a choice at the top of a schema")
            return self._mapping(dereferenced(root), notation)
        is_plain = (
            root.keys() <= _MAPPING_KEYWORDS
            and root.get("additionalProperties") is False
            and len(root.get("properties", {})) <= _MAX_PROPERTIES
        )
        return self._mapping(root, JSON) if is_plain else self._lark.rule(json_of(root))

    def _value(self, schema: Any, notation: Notation) -> str:
        """A value, and the notation's text after it."""
        schema = schema if isinstance(schema, dict) else {}
        text = json.dumps(schema)
        key = (text, notation, self._strict, self._root_text if "$ref" in text else None)
        return self._lark.define(key, lambda name: f"{name}: {self._body(schema, notation)}")

    def _body(self, schema: Schema, notation: Notation) -> str:
        if notation == JSON:
            return self._json(schema)
        rest = {
            key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")
        }
        if "$ref" in schema:
            return self._value(_merged(resolve(schema["$ref"], self._root), rest), notation)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return one_of(self._value(_merged(option, rest), notation) for option in options)
        if values := listed_values(schema):
            return one_of(self._constant(value, notation) for value in values)
        kinds = stated_types(schema) or JSON_TYPES.values()
        return one_of(self._typed({**schema, "type": kind}, notation) for kind in kinds)

    def _json(self, schema: Schema) -> str:
        if '"$ref"' in json.dumps(schema):
            schema = schema | {"$defs": self._root.get("$defs", {})}
        return json_of(schema)

    def _constant(self, value: Any, notation: Notation) -> str:
        if isinstance(value, bool) or value is None:
            spellings = [word for word, meaning in CONSTANTS.items() if meaning is value]
        else:
            spellings = _spellings(value, notation)
        return one_of(self._lark.literal(text + notation.after_value) for text in spellings)

    def _typed(self, schema: Schema, notation: Notation) -> str:
        kind = schema["type"]
        if kind in ("boolean", "null"):
            values = (True, False) if kind == "boolean" else (None,)
            return one_of(self._constant(value, notation) for value in values)
        if kind == "string":
            return self._string(schema, notation)
        inner = notation.inner
        if kind in ("integer", "number") or inner == JSON:
            value = self._lark.rule(self._json(schema))
        else:
            value = self._list(schema, inner) if kind == "array" else self._mapping(schema, inner)
        return f"{value} {self._lark.literal(notation.after_value)}"

    def _string(self, schema: Schema, notation: Notation) -> str:
        lark = self._lark
        if notation.escapes:
            if schema.keys() & _STRING_KEYWORDS:  # a JSON string is a Python one too
                return lark.rule(self._json(schema))
            return one_of(rf"/{quote}([^{quote}\\]|\\.)*{quote}/" for quote in notation.quotes)
        opening = notation.quotes[0] if notation.quotes else ""
        closing = opening or notation.after_value
        tag = closing.strip()
        if not (patterns := self._patterns(schema)):
            rest = f"{lark.text_through(tag)} {lark.literal(closing.partition(tag)[2])}"
        else:
            holds_tag = lark.terminal(f"{ANY_TEXT} {quoted(tag)} {ANY_TEXT}")
            text = lark.terminal(" & ".join([*patterns, f"~{holds_tag}"]))
            if lark.is_token(lark.split(closing)[0]):
                rest = f"{text} {lark.literal(closing)}"
            else:  # as one terminal, since the text would run on into its closing tag
                rest = lark.terminal(f"{text} {quoted(closing)}")
        return f"{lark.literal(opening)} {rest}"

    def _patterns(self, schema: Schema) -> list[str]:
        """What a string must match, where it is written with no escapes."""
        patterns = []
        if schema.keys() & {"minLength", "maxLength"}:
            patterns.append(f"(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}")
        if pattern := schema.get("pattern"):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            patterns.append(f"{before}({pattern.removeprefix('^').removesuffix('$')}){after}")
        if (format := schema.get("format")) in _STRING_FORMATS:
            patterns.append(_STRING_FORMATS[format])
        elif format:
            self._cannot_enforce(f"the format {format!r}")
        return [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]

    def _list(self, schema: Schema, notation: Notation) -> str:
        self._check_keywords(schema)
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value(None if "prefixItems" in schema else schema.get("items"), notation)
        more = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({quoted(notation.separator)} {item}){more}"
        return f'"[" ({items}){"" if fewest else "?"} "]"'

    def _mapping(self, schema: Schema, notation: Notation) -> str:
        self._check_keywords(schema)
        required = list(dict.fromkeys(schema.get("required", [])))
        properties = dict.fromkeys(required) | schema.get("properties", {})
        properties = {key: part for key, part in properties.items() if part is not False}
        if len(properties) > _MAX_PROPERTIES:
            self._cannot_enforce(f"more than {_MAX_PROPERTIES} properties")
            return self._mapping({}, notation)
        members = [
            self._member(self._key(key, notation), part, notation)
            for key, part in properties.items()
        ]
        other = None
        if (extra := schema.get("additionalProperties", not properties)) is not False:
            other = self._member(self._other_key(list(properties), notation), extra, notation)
        body = self._in_any_order(members, len(required), other, notation.separator)
        literal = self._lark.literal
        return f"{literal(notation.opening)} {body} {literal(notation.closing)}"

    def _member(self, key: str, schema: Any, notation: Notation) -> str:
        literal = self._lark.literal
        value = self._value(schema, notation)
        return f"{literal(notation.before_key)} {key} {literal(notation.before_value)} {value}"

    def _key(self, key: str, notation: Notation) -> str:
        return one_of(map(quoted, _spellings(key, notation) if notation.quoted_keys else [key]))

    def _other_key(self, known: list[str], notation: Notation) -> str:
        key = r"/[\w$][\w.$ -]*/"
        if known:
            key = self._lark.terminal(f"{key} & ~{one_of(map(quoted, known))}")
        quotes = map(quoted, notation.quotes) if notation.quoted_keys else [""]
        return self._lark.terminal(one_of(f"{quote} {key} {quote}" for quote in quotes))

    def _in_any_order(
        self, members: list[str], num_required: int, other: str | None, separator: str
    ) -> str:
        """Each member at most once, the first `num_required` at least once, and `other` freely.

        The rules' parameter has a bit set for each member that has been written.
        """
        if not members and not other:
            return ""

        def write(name: str) -> str:
            steps = [
                f"{member} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
                for bit, member in enumerate(members)
            ]
            if other:
                steps.append(f"{other} {name}_rest::_")
            may_end = f"%if is_ones([0:{num_required}])" if num_required else ""
            may_go_on = "" if other else f"%if not(is_ones([0:{len(members)}]))"
            go_on = f"{self._lark.literal(separator)} {name}::_ {may_go_on}"
            return f'{name}::_ : {" | ".join(steps)}\n{name}_rest::_ : "" {may_end} | {go_on}'

        name = self._lark.define((*members, num_required, other, separator), write)
        start = f"{name}::0x0"
        # Twice, or llguidance would inline it, which fails where a mapping holds its own kind.
        return self._lark.rule(f"{start} | {start}") if num_required else f"({start})?"

    def _check_keywords(self, schema: Schema) -> None:
        for keyword in _ONLY_IN_JSON:
            if keyword in schema:
                self._cannot_enforce(f"'{keyword}'")

    def _cannot_enforce(self, what: str) -> None:
        if self._strict:
            raise GrammarError(f"{what} cannot be enforced in this model's tool format")


def _merged(schema: Any, beside: Schema) -> Schema:
    return beside | schema if isinstance(schema, dict) else beside


def _spellings(value: Any, notation: Notation) -> list[str]:
    spellings = [CallWriter().value(value, notation)]
    if isinstance(value, str) and "'" in notation.quotes:
        spellings.append(repr(value))
    return spellings
