"""Tool calls as rules of a grammar."""

from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import regex_to_lark

from serve_app.errors import RequestError
from serve_app.markup.syntax import CallSyntax, loose_pattern
from serve_app.text.grammars import schemas
from serve_app.text.grammars.arguments import ArgumentGrammar
from serve_app.text.grammars.lark import GrammarError, LarkBuilder, one_of, quoted
from serve_app.text.grammars.limits import check_size
from serve_app.types import Tool, Tools

ANY_ARGUMENTS = {"type": "object"}
_AFTER_WORD = r"\s\"(){}\[\]"
_WORD = f" ?[^{_AFTER_WORD}]*"


@dataclass(frozen=True)
class Signature:
    """A tool that may be called, with as much of its schema as will be enforced."""

    name: str
    schema: schemas.Schema
    strict: bool


def signatures(tools: Tools) -> list[Signature]:
    forced = tools.choice == "required"
    return [_signature(tool, forced) for tool in tools.offered if tools.only in (None, tool.name)]


def _strict_refusal(name: str, error: GrammarError) -> RequestError:
    return RequestError(
        f"Invalid 'tools': the schema of the strict tool {name!r}: {error}", "tools"
    )


def _signature(tool: Tool, forced: bool) -> Signature:
    try:
        check_size(tool.parameters)
        schema = schemas.simplified(dict(tool.parameters or {"properties": {}}))
        if not tool.strict:
            schema = schemas.relaxed(schema, schema)
        schema["type"] = "object"
        # Unlisted arguments are valid by the schema's default, but no function takes them.
        lists_all = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf"}
        if lists_all or (len(schema) == 1 and (forced or tool.strict)):
            schema.setdefault("additionalProperties", False)
        schema = schemas.with_all_targets_in_defs(schema)
        schemas.check(schema)
    except GrammarError as error:
        if tool.strict:
            raise _strict_refusal(tool.name, error) from None
        schema = ANY_ARGUMENTS
    return Signature(tool.name, schema, tool.strict)


class CallGrammar:
    """Writes the rules for the calls of one answer, in one syntax."""

    def __init__(
        self, lark: LarkBuilder, syntax: CallSyntax, tools: Sequence[Signature], parallel: bool
    ) -> None:
        self._lark = lark
        self._syntax = syntax
        self._arguments = {tool.name: self._arguments_of(tool) for tool in tools}
        calls = (
            f"{quoted(name)} {self._text(syntax.before_arguments)} {arguments}"
            for name, arguments in self._arguments.items()
        )
        after = self._text(syntax.after_arguments)
        self._call = lark.rule(one_of(calls))  # from its name to the end of its arguments
        more = ""
        if parallel and syntax.separator is not None:
            more = f"({lark.literal(syntax.separator + syntax.before_name)} {self._call} {after})*"
        self._ending = f"{after} {more} {lark.literal(syntax.closing)}"

    def calls(self, written: str = "") -> str:
        """Calls, whose first characters may be `written` already."""
        head = self._lark.literal(self._syntax.head.removeprefix(written))
        return f"{head} {self._call} {self._ending}"

    def text_then_calls(self, triggers: Sequence[str]) -> str:
        """Free text, which may hold the first token of none of `triggers`, and then calls."""
        lark = self._lark
        trigger = self._syntax.trigger
        if trigger is None:
            rest = lark.literal(self._syntax.before_arguments[1:])
            calls = (f"{self._named(name)} {rest} {rule}" for name, rule in self._arguments.items())
            return f"{self._text_through_head(triggers)} {one_of(calls)} {self._ending}"
        before = self._syntax.head.partition(trigger)[0]
        if lark.is_token(lark.split(trigger)[0]):
            return f"{lark.free_text(triggers)} {self.calls(before)}"
        text = lark.free_text(triggers, last=lark.up_to(quoted(trigger)))
        return f"{text} {self.calls(before + trigger)}"

    def false_start(self, triggers: Sequence[str]) -> str:
        """In a syntax with no trigger: free text, a head, and a word that names no tool."""
        any_name = self._lark.terminal(one_of(map(self._named, self._arguments)))
        other_word = self._lark.terminal(f"/{_WORD}[{_AFTER_WORD}]/ & ~{any_name}")
        return f"{self._text_through_head(triggers)} {other_word}"

    def unfinished_start(self, triggers: Sequence[str]) -> str:
        """As `false_start`, where the answer ends before the word does."""
        return f"{self._text_through_head(triggers)} /{_WORD}/"

    def _text_through_head(self, triggers: Sequence[str]) -> str:
        # One search for all tools: a search for each would soon pass llguidance's limits.
        head = self._lark.up_to(f"/{regex_to_lark(loose_pattern(self._syntax.head))}/")
        return self._lark.free_text(triggers, last=head)

    def _named(self, name: str) -> str:
        """A tool's name, with the character that shows it to be whole."""
        return self._lark.terminal(f'" "? {quoted(name + self._syntax.before_arguments[0])}')

    def _arguments_of(self, tool: Signature) -> str:
        grammar = ArgumentGrammar(self._lark, tool.schema, tool.strict)
        try:
            return self._lark.rule(grammar.arguments(self._syntax.notation))
        except GrammarError as error:
            if not tool.strict:
                raise
            raise _strict_refusal(tool.name, error) from None

    def _text(self, text: str) -> str:
        """A text of the syntax, in which a call's id may stand."""
        literal = self._lark.literal
        before, has_id, after = text.partition("$id")
        if not has_id:
            return literal(text)
        opening, _, closing = self._syntax.call_id.partition("$id")
        call_id = f"({literal(opening)} /[a-zA-Z0-9]{{9}}/ {literal(closing)})?"
        return f"{literal(before)} {call_id} {literal(after)}"
