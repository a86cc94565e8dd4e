"""Reading tool calls as they stream."""

import re
from collections.abc import Callable

from serve_app.markup.syntax import CallSyntax, words_of
from serve_app.text.answer.arguments import ArgumentReader
from serve_app.text.answer.scanner import Parser, Scanner
from serve_app.types import CallDelta, Markup

_NAME = re.compile(r"[\w.:-]*")
_CALL_ID = re.compile(r"\w*")


class CallReader:
    """Reads the calls of one answer. A call is announced once its arguments begin."""

    def __init__(self, scanner: Scanner, markup: Markup, emit: Callable[[CallDelta], None]) -> None:
        self._scanner = scanner
        self._tools = markup.tools
        self._parallel = markup.parallel
        self._emit = emit
        self._syntaxes = markup.tool_format.syntaxes if markup.tool_format else ()
        self.markers = tuple(map(_first_marker, self._syntaxes))  # where a call may start
        self.names: list[str] = []  # of the calls so far

    @property
    def is_full(self) -> bool:
        """Whether no more calls are wanted."""
        return bool(self.names) and not self._parallel

    def read(self, marker: str) -> Parser[bool]:
        """Read the calls that start at `marker`. If none does, nothing is taken."""
        for syntax in self._syntaxes:
            if _first_marker(syntax) != marker:
                continue
            if name := (yield from self._scanner.attempt(self._head(syntax, syntax.head))):
                yield from self._calls(syntax, name)
                return True
        return False

    def _calls(self, syntax: CallSyntax, first_name: str) -> Parser[None]:
        scanner = self._scanner
        name: str | None = first_name
        between = (syntax.separator or "") + syntax.before_name
        while name:
            self.names.append(name)
            self._emit(CallDelta(len(self.names) - 1, name))
            arguments = ArgumentReader(scanner, self._emit_arguments, self._tools[name])
            yield from arguments.mapping(syntax.notation)
            if self.is_full:
                return
            yield from self._finish(syntax, syntax.after_arguments)
            name = yield from scanner.attempt(self._head(syntax, between))
        yield from self._finish(syntax, syntax.closing)

    def _emit_arguments(self, text: str) -> None:
        self._emit(CallDelta(len(self.names) - 1, arguments=text))

    def _head(self, syntax: CallSyntax, before_name: str) -> Parser[str | None]:
        """Read up to a call's arguments, and return the tool's name if it was offered."""
        scanner = self._scanner
        if not (yield from scanner.accept(before_name)):
            return None
        yield from scanner.skip_spaces()
        name = yield from scanner.run(_NAME)
        if name not in self._tools or not (
            yield from self._accept(syntax, syntax.before_arguments)
        ):
            return None
        notation = syntax.notation
        starts = [notation.opening] if notation.opening else [notation.before_key, notation.closing]
        return name if (yield from scanner.comes_next(*starts)) else None

    def _finish(self, syntax: CallSyntax, ending: str) -> Parser[None]:
        """The arguments are whole, so the call stands even if the answer ends inside `ending`."""
        scanner = self._scanner
        if not (yield from self._accept(syntax, ending)) and scanner.ended:
            rest = "".join(scanner.unread.split())
            if "".join(ending.replace("$id", "").split()).startswith(rest):
                scanner.take(len(scanner.unread))

    def _accept(self, syntax: CallSyntax, text: str) -> Parser[bool]:
        before, has_id, after = text.partition("$id")
        if not (yield from self._scanner.accept(before)):
            return False
        if has_id:
            yield from self._scanner.attempt(self._skip_id(syntax))
        return (yield from self._scanner.accept(after))

    def _skip_id(self, syntax: CallSyntax) -> Parser[bool]:
        """A model's ids may repeat, so the protocols make their own."""
        before, _, after = syntax.call_id.partition("$id")
        if not (yield from self._scanner.accept(before)):
            return False
        yield from self._scanner.run(_CALL_ID)
        return (yield from self._scanner.accept(after))


def _first_marker(syntax: CallSyntax) -> str:
    return syntax.trigger or words_of(syntax.head)[0]
