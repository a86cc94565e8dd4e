"""What an entry in the tables of formats consists of."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from serve_app.markup.notations import JSON, Notation

# A chat template has a format if it holds every text of one of these groups.
Signs = tuple[tuple[str, ...], ...]

_INSTRUCTIONS = """You can call these tools:

$tool_lines

To call one, write it in exactly this form:
$example

If no tool is needed, answer in plain text."""


@dataclass(frozen=True)
class CallSyntax:
    """One way to write tool calls: `opening call (separator call)* closing`."""

    call: str  # with $name and then $arguments in it, and perhaps $id after the name
    # The text that begins a call. Without one, a call has begun only once a tool's name stands in
    # its place, so that ordinary words and braces remain text.
    trigger: str | None
    opening: str = ""
    separator: str | None = ""  # None if a turn has one call
    closing: str = ""
    notation: Notation = JSON
    call_id: str = ""  # what may stand for $id in `call`; the id itself is $id here

    @property
    def before_name(self) -> str:
        return self.call.partition("$name")[0]

    @property
    def before_arguments(self) -> str:
        return self.call.partition("$name")[2].partition("$arguments")[0]

    @property
    def after_arguments(self) -> str:
        return self.call.partition("$arguments")[2]

    @property
    def head(self) -> str:
        """All that comes before the first call's name."""
        return self.opening + self.before_name

    def texts(self) -> Iterator[str]:
        notation = self.notation
        yield from (self.opening, self.call, self.separator or "", self.closing, self.call_id)
        yield from (notation.before_key, notation.before_value, notation.after_value)
        yield from (notation.closing, *notation.quotes)


@dataclass(frozen=True)
class ToolFormat:
    """How a family of models is told of tools, calls them, and is given their results."""

    name: str
    signs: Signs
    syntaxes: tuple[CallSyntax, ...]  # all are read; the first is written, and forced
    labels: tuple[str, ...] = ()  # marks in an answer's text that are not shown
    thought_label: str | None = None  # starts reasoning that lasts until a call or a label
    turn_end: str | None = None  # after a call, nothing from here on is the model's to write
    forces_one_call: bool = False  # for models that, once made to call, go on calling
    # The rest is for templates that do not write tools or results themselves.
    instructions: str = _INSTRUCTIONS  # may use $tools, $functions, $tool_lines and $example
    result: str = "<tool_response>\n$result\n</tool_response>"
    plain_roles: bool = False  # always write all of it, in system, user and assistant turns

    def texts(self) -> Iterator[str]:
        for syntax in self.syntaxes:
            yield from syntax.texts()
        yield from (*self.labels, self.turn_end or "", self.instructions, self.result)


@dataclass(frozen=True)
class ReasoningFormat:
    """How a family of models thinks aloud: `opening REASONING closing resume`, then the answer."""

    signs: Signs
    opening: str
    closing: str
    resume: str = ""
    text_opening: str = ""  # what must come before an answer that is text
    labels: tuple[str, ...] = ()  # marks in an answer's text that are not shown
    switch: str = "enable_thinking"  # the template's option that turns thinking on

    @property
    def all_labels(self) -> tuple[str, ...]:
        return tuple(label for label in (self.resume, self.text_opening, *self.labels) if label)

    def texts(self) -> Iterator[str]:
        yield from (self.opening, self.closing, *self.all_labels)


def has_signs(template: str, signs: Signs) -> bool:
    return any(all(sign in template for sign in group) for group in signs)


def words_of(text: str) -> list[str]:
    """The parts of a format's text between which a model may put any whitespace, or none."""
    return re.findall(r"[{}\[\]():,]|[^\s{}\[\]():,]+", text)


def loose_pattern(text: str) -> str:
    """A regular expression for `text`, however it is spaced."""
    return r"\s*".join(map(re.escape, words_of(text)))
