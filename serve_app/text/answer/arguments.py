"""Reading a call's arguments in any notation, and passing them on as JSON while they stream."""

import json
import re
from collections.abc import Mapping

from serve_app.markup.notations import CONSTANTS, PYTHON, Notation
from serve_app.markup.syntax import words_of
from serve_app.text.answer.scanner import Parser, Scanner, Sink

_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^,{}()]+")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r"\\(?:[\"\\/bfnrt]|u[0-9a-fA-F]{4})")
_LONGEST_ESCAPE = 6
_AFTER_A_STRING = (",", ":", "}", "]", ")")
_MAX_DEPTH = 64
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
}


class BrokenArgumentsError(Exception):
    """The text is not in the notation, or has ended too soon."""


class ArgumentReader:
    """Reads one call's arguments. What `sink` gets is always the start of valid JSON."""

    def __init__(
        self, scanner: Scanner, sink: Sink, types: Mapping[str, frozenset[str]] | None = None
    ) -> None:
        self._scanner = scanner
        self._sink = sink
        self._types = types or {}  # the JSON types that each parameter may have

    def mapping(self, notation: Notation, depth: int = 0) -> Parser[None]:
        yield from self._expect(notation.opening)
        self._sink("{")
        is_first = True
        while not (yield from self._scanner.accept(notation.closing)):
            if not is_first:
                yield from self._expect(notation.separator)
                self._sink(", ")
            is_first = False
            key = yield from self._key(notation)
            if notation.quotes:
                yield from self.value(notation, depth)
            else:
                yield from self._tagged_value(notation, self._types.get(key, frozenset()))
        self._sink("}")

    def value(self, notation: Notation, depth: int = 0) -> Parser[None]:
        if depth > _MAX_DEPTH:
            raise BrokenArgumentsError
        yield from self._scanner.skip_spaces()
        start = yield from self._scanner.peek("{", "[", *notation.quotes)
        if start == "{":
            yield from self.mapping(notation.inner, depth + 1)
        elif start == "[":
            yield from self._list(notation.inner, depth + 1)
        elif start:
            yield from self._string(start, notation.escapes, self._sink)
        else:
            yield from self._scalar()

    def _key(self, notation: Notation) -> Parser[str]:
        scanner = self._scanner
        yield from self._expect(notation.before_key)
        yield from scanner.skip_spaces()
        parts: list[str] = []
        if quote := (yield from scanner.peek(*notation.quotes)):
            yield from self._string(quote, notation.escapes, parts.append)
            key: str = json.loads("".join(parts))
        else:
            yield from scanner.until((words_of(notation.before_value)[0],), parts.append)
            key = "".join(parts).strip()
            if notation.quotes and not _BARE_KEY.fullmatch(key):
                raise BrokenArgumentsError
        yield from self._expect(notation.before_value)
        self._sink(f'"{_escaped(key)}": ')
        return key

    def _list(self, notation: Notation, depth: int) -> Parser[None]:
        self._sink(self._scanner.take(1))
        is_first = True
        while not (yield from self._scanner.accept("]")):
            if not is_first:
                yield from self._expect(",")
                self._sink(", ")
            is_first = False
            yield from self.value(notation, depth)
        self._sink("]")

    def _scalar(self) -> Parser[None]:
        word = yield from self._scanner.run(_WORD)
        if word not in CONSTANTS and not _NUMBER.fullmatch(word):
            raise BrokenArgumentsError
        self._sink(json.dumps(CONSTANTS[word]) if word in CONSTANTS else word)

    def _string(self, quote: str, escapes: bool, sink: Sink) -> Parser[None]:
        scanner = self._scanner
        scanner.take(len(quote))
        sink('"')
        markers = (quote, "\\") if escapes else (quote,)
        while marker := (yield from scanner.until(markers, lambda text: sink(_escaped(text)))):
            if marker == "\\":
                sink((yield from self._escape()))
                continue
            scanner.take(len(quote))
            # Some templates, and so their models, leave an apostrophe unescaped.
            if quote == "'" and (yield from self._is_inside_string()):
                sink(quote)
                continue
            sink('"')
            return
        raise BrokenArgumentsError

    def _is_inside_string(self) -> Parser[bool]:
        return not (yield from self._scanner.comes_next(*_AFTER_A_STRING))

    def _escape(self) -> Parser[str]:
        scanner = self._scanner
        while not (scanner.ended or len(scanner.unread) >= _escape_length(scanner.unread)):
            yield
        if found := _ESCAPE.match(scanner.unread):
            return scanner.take(found.end())
        if scanner.unread.startswith("\\'"):
            return scanner.take(2)[1]
        return _escaped(scanner.take(1))  # as in Python, the backslash stands for itself

    def _tagged_value(self, notation: Notation, types: frozenset[str]) -> Parser[None]:
        if types == {"string"}:
            self._sink('"')
            yield from self._tagged_text(notation, lambda text: self._sink(_escaped(text)))
            self._sink('"')
        else:
            parts: list[str] = []
            yield from self._tagged_text(notation, parts.append)
            self._sink(_typed("".join(parts), types))

    def _tagged_text(self, notation: Notation, sink: Sink) -> Parser[None]:
        """A closing tag counts only if the next argument or the end of the call follows it."""
        scanner = self._scanner
        padding = notation.before_value.removeprefix(notation.before_value.rstrip())
        if (yield from scanner.peek(padding)):
            scanner.take(len(padding))
        tags = (notation.after_value.rstrip(), notation.after_value.strip())
        while tag := (yield from scanner.until(tags, sink)):
            scanner.take(len(tag))
            if (yield from scanner.comes_next(notation.before_key, notation.closing)):
                return
            if scanner.ended and not scanner.unread.strip():
                break
            sink(tag)
        raise BrokenArgumentsError

    def _expect(self, text: str) -> Parser[None]:
        if not (yield from self._scanner.accept(text)):
            raise BrokenArgumentsError


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _escape_length(text: str) -> int:
    return _LONGEST_ESCAPE if text.startswith("\\u") else 2


def _typed(text: str, types: frozenset[str]) -> str:
    """As JSON: the value that `text` spells if the schema allows its type, or else the text."""
    parts: list[str] = []
    scanner = Scanner(text.strip(), ended=True)
    try:
        list(ArgumentReader(scanner, parts.append).value(PYTHON))
        spelt_types = _TYPES.get(type(json.loads("".join(parts))), set())
    except (BrokenArgumentsError, ValueError):
        spelt_types = set()
    if spelt_types and not scanner.unread and (not types or types & spelt_types):
        return "".join(parts)
    if types and "string" not in types:
        raise BrokenArgumentsError
    return f'"{_escaped(text)}"'
