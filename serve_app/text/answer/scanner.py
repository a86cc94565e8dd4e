"""Parsing text that is still arriving.

A parser is a generator that yields whenever it needs more text, so it reads like one that has the
whole text, and its result cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from serve_app.markup.syntax import words_of

Result = TypeVar("Result")
Parser: TypeAlias = Generator[None, None, Result]
Sink: TypeAlias = Callable[[str], None]

_SPACES = re.compile(r"\s*")


class Scanner:
    """The text that has arrived and is not parsed yet, and the steps that parsers are made of."""

    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.unread = text
        self.ended = ended  # once it is set, no step waits
        self._taken: list[str] | None = None  # during an attempt

    @property
    def is_holding(self) -> bool:
        return bool(self.unread or self._taken)

    def take(self, size: int) -> str:
        text = self.unread[:size]
        self.unread = self.unread[size:]
        if text and self._taken is not None:
            self._taken.append(text)
        return text

    def peek(self, *options: str) -> Parser[str | None]:
        """The longest of `options` that comes next. Nothing is taken."""
        while not self.ended and any(_may_become(self.unread, option) for option in options):
            yield
        return max(filter(self.unread.startswith, options), key=len, default=None)

    def run(self, characters: re.Pattern[str]) -> Parser[str]:
        """Take all that a pattern such as `\\w*` matches."""
        parts = []
        while True:
            found = characters.match(self.unread)
            parts.append(self.take(found.end() if found else 0))
            if self.unread or self.ended:
                return "".join(parts)
            yield

    def skip_spaces(self) -> Parser[str]:
        return self.run(_SPACES)

    def accept(self, text: str) -> Parser[bool]:
        """Take `text` if it comes next, however it is spaced."""
        return self.attempt(self._words(text))

    def until(self, markers: tuple[str, ...], sink: Sink) -> Parser[str | None]:
        """Give `sink` the text up to the next marker, and return that. It is not taken."""
        while True:
            found = _start_of_any(markers).search(self.unread)
            if text := self.take(found.start() if found else len(self.unread)):
                sink(text)
            if found:
                if marker := (yield from self.peek(*markers)):
                    return marker
                sink(self.take(1))
            elif self.ended:
                return None
            else:
                yield

    def attempt(self, parser: Parser[Result], keep: bool = True) -> Parser[Result]:
        """Run `parser`, and put back what it took if its result is false, or `keep` is."""
        outer = self._taken
        taken = self._taken = list[str]()
        result = yield from parser
        self._taken = outer
        if not (result and keep):
            self.unread = "".join(taken) + self.unread
        elif outer is not None:
            outer += taken
        return result

    def comes_next(self, *texts: str) -> Parser[bool]:
        """Whether `accept` would take one of `texts`."""
        for text in texts:
            if (yield from self.attempt(self._words(text), keep=False)):
                return True
        return False

    def _words(self, text: str) -> Parser[bool]:
        for word in words_of(text):
            yield from self.skip_spaces()
            if not (yield from self.peek(word)):
                return False
            self.take(len(word))
        return True


def _may_become(text: str, option: str) -> bool:
    return len(text) < len(option) and option.startswith(text)


@lru_cache(maxsize=256)
def _start_of_any(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
