"""The grammar of an assistant's whole turn: free reasoning, and then text, JSON or calls."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from serve_app.errors import RequestError
from serve_app.markup.syntax import CallSyntax, ReasoningFormat, ToolFormat
from serve_app.text.grammars.calls import ANY_ARGUMENTS, CallGrammar, Signature
from serve_app.text.grammars.constraints import constraint_source
from serve_app.text.grammars.lark import GrammarError, LarkBuilder, compiled, one_of, quoted
from serve_app.types import Constraint, Tools

Thinking = Literal["begun", "possible", "over"]  # where the prompt leaves the model's reasoning

_SPACES = r"/\s{0,4}/"


@dataclass(frozen=True)
class ModelFormats:
    """The formats that one model writes, and the control tokens that its grammars must name."""

    tools: ToolFormat
    reasoning: ReasoningFormat | None
    marks: Mapping[str, int]  # those that the formats use, by their text
    ordinary_tokens: Collection[int]  # those that may stand in free text


@dataclass(frozen=True)
class Turn:
    """What a request asks of the assistant's turn."""

    thinking: Thinking
    constraint: Constraint | None
    tools: Tools | None
    signatures: Sequence[Signature]
    written: str = ""  # the start of a forced call, if it is in the prompt


def turn_grammar(formats: ModelFormats, turn: Turn) -> str | None:
    if not turn.tools and not turn.constraint:
        return None
    parts = {}
    if turn.constraint and not (turn.tools and turn.tools.choice == "required"):
        if turn.tools and turn.constraint.kind != "json":
            field = turn.constraint.field
            raise RequestError(f"'{field}' cannot be used with 'tools'.", field)
        parts["constraint"] = constraint_source(turn.constraint)
    try:
        return compiled(_TurnGrammar(formats, turn).source(), **parts)
    except GrammarError as error:
        # Each schema is valid, so the grammar is too large.
        loose = [s if s.strict else replace(s, schema=ANY_ARGUMENTS) for s in turn.signatures]
        if loose == list(turn.signatures):
            field = turn.constraint.field if turn.constraint and not turn.tools else "tools"
            raise RequestError(f"Invalid '{field}': {error}", field) from None
        return turn_grammar(formats, replace(turn, signatures=loose))


class _TurnGrammar:
    """Writes the rules for one turn."""

    def __init__(self, formats: ModelFormats, turn: Turn) -> None:
        self._formats = formats
        self._turn = turn
        self._lark = LarkBuilder(formats.marks, formats.ordinary_tokens)
        syntaxes = formats.tools.syntaxes if turn.tools else ()
        self._triggers = [syntax.trigger for syntax in syntaxes if syntax.trigger]

    def source(self) -> str:
        lark = self._lark
        answer = lark.rule(self._answer())
        reasoning = self._formats.reasoning
        if reasoning is None or self._turn.thinking == "over":
            return lark.source(answer)
        thought = lark.text_through(reasoning.closing, without=self._triggers)
        resume = lark.literal(reasoning.resume) or _SPACES
        rest = f"{thought} {resume} {answer}"
        if self._turn.thinking == "begun":
            return lark.source(rest)
        return lark.source(f"{self._opening(reasoning.opening.rstrip())} {rest} | {answer}")

    def _opening(self, opening: str) -> str:
        lark = self._lark
        if lark.is_token(lark.split(opening)[0]):
            return f"{_SPACES} {lark.literal(opening)}"
        # Lazy, or free text would run on through it.
        return lark.define("opening", lambda name: f"{name}[lazy]: {_SPACES} {quoted(opening)}")

    def _answer(self) -> str:
        turn = self._turn
        if turn.tools is None:
            return self._constrained_text()
        syntaxes = self._formats.tools.syntaxes
        parallel = turn.tools.parallel
        if turn.tools.choice == "required":
            parallel = parallel and not self._formats.tools.forces_one_call
            return CallGrammar(self._lark, syntaxes[0], turn.signatures, parallel).calls(
                turn.written
            )
        if turn.constraint:
            # A call that starts with a brace would take the place of every JSON answer.
            syntax = next(syntax for syntax in syntaxes if not syntax.head.startswith("{"))
            calls = CallGrammar(self._lark, syntax, turn.signatures, parallel).calls()
            return one_of([self._constrained_text(), calls])
        return self._text_or_calls(
            {
                syntax: CallGrammar(self._lark, syntax, turn.signatures, parallel)
                for syntax in syntaxes
            }
        )

    def _text_or_calls(self, grammars: Mapping[CallSyntax, CallGrammar]) -> str:
        """Stretches of text that end in a label or a false start, and then the last one."""
        triggers = self._triggers
        text = self._lark.free_text(triggers)
        stretches = [f"{text} {label}" for label in self._labels_with_tokens()]
        endings = [text]
        for syntax, grammar in grammars.items():
            endings.append(grammar.text_then_calls(triggers))
            if syntax.trigger is None:
                stretches.append(grammar.false_start(triggers))
                endings.append(grammar.unfinished_start(triggers))
        return f"{one_of(stretches)}* {one_of(endings)}" if stretches else one_of(endings)

    def _constrained_text(self) -> str:
        reasoning = self._formats.reasoning
        opening = reasoning.text_opening if reasoning and self._turn.thinking != "over" else ""
        return f"{self._lark.literal(opening)} @constraint"

    def _labels_with_tokens(self) -> list[str]:
        """Free text holds any other label as it is."""
        lark = self._lark
        reasoning = self._formats.reasoning
        labels = (*self._formats.tools.labels, *(reasoning.all_labels if reasoning else ()))
        return [lark.literal(label) for label in labels if lark.is_token(lark.split(label)[0])]
