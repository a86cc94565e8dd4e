"""Putting a grammar together in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

from llguidance import LLMatcher

ANY_TEXT = "/(?s:.*)/"
_MAX_RULES = 20_000
_MAX_NESTING = 100  # well inside Python's limit on recursion
# One way to space JSON: left free, small models write blank lines until their tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forcing would work out all text that must follow, at every token, on the engine's thread.
_OPTIONS = '\n%llguidance {"no_forcing": true}'


class GrammarError(Exception):
    """A grammar cannot be made. The message says what stands in the way."""


class LarkBuilder:
    """The rules of one grammar. Its methods return expressions, for use in further rules.

    No text matches a control token, so a grammar has to name each by its id.
    """

    def __init__(self, marks: Mapping[str, int], ordinary_tokens: Collection[int] = ()) -> None:
        self._marks = marks  # the control tokens that the model's formats use, by their text
        self._ordinary_tokens = frozenset(ordinary_tokens)  # those that free text may hold
        longest_first = sorted(marks, key=len, reverse=True)
        self._any_mark = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[Hashable, str] = {}
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def define(self, key: Hashable, write: Callable[[str], str], prefix: str = "r") -> str:
        """The name of the rule for `key`. `write` gets it, since a rule may refer to itself."""
        if key not in self._names:
            num_unfinished = len(self._names) - len(self._lines)
            if len(self._names) > _MAX_RULES or num_unfinished > _MAX_NESTING:
                raise GrammarError("it is too large, or nested too deeply")
            name = self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(write(name))
        return self._names[key]

    def rule(self, body: str) -> str:
        return self.define(("rule", body), lambda name: f"{name}: {body}")

    def terminal(self, body: str) -> str:
        return self.define(("terminal", body), lambda name: f"{name}: {body}", prefix="T")

    def up_to(self, ending: str) -> str:
        """Any text, up to and with the first match of the terminal `ending`."""
        return self.define(("lazy", ending), lambda name: f"{name}[lazy]: {ANY_TEXT} {ending}")

    def split(self, text: str) -> list[str]:
        """A format's text, cut around its control tokens."""
        return [part for part in self._any_mark.split(text) if part]

    def is_token(self, part: str) -> bool:
        return part in self._marks

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._marks[part]}]>" if self.is_token(part) else quoted(part)
            for part in self.split(text)
        )

    def free_text(self, without: Iterable[str] = (), last: str = ANY_TEXT) -> str:
        """Text and ordinary tokens, except those that the texts `without` start with.

        `last` is the text after the last token.
        """
        excluded = {self._marks.get(self.split(text)[0]) for text in without}
        tokens = sorted(self._ordinary_tokens - excluded)
        if not tokens:
            return last
        return f"{self.rule(f'({ANY_TEXT} <[{_ranges(tokens)}]>)*')} {last}"

    def text_through(self, ending: str, without: Iterable[str] = ()) -> str:
        """Free text and then `ending`, which counts in ordinary tokens too, as in the reader."""
        ways = [self.up_to(quoted(ending))]
        if self.is_token(self.split(ending)[0]):
            ways.append(f"{ANY_TEXT} {self.literal(ending)}")
        return self.free_text([ending, *without], last=one_of(ways))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def json_of(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def compiled(main: str, **parts: str) -> str:
    """In the form that a job carries. `main` names each of `parts` as `@name`."""
    grammars = [{"lark_grammar": main + _OPTIONS}]
    grammars += [{"name": name, "lark_grammar": source} for name, source in parts.items()]
    grammar = json.dumps({"grammars": grammars})
    if problem := LLMatcher.validate_grammar(grammar):
        raise GrammarError(problem.splitlines()[0][:300])
    return grammar


def _ranges(tokens: list[int]) -> str:
    """Some vocabularies have thousands of unused tokens in a row."""
    members = set(tokens)
    firsts = [token for token in tokens if token - 1 not in members]
    lasts = [token for token in tokens if token + 1 not in members]
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
