"""A client's schema, pattern, choices or grammar, as a grammar."""

from llguidance import gbnf_to_lark, regex_to_lark

from serve_app.errors import RequestError, first_line
from serve_app.text.grammars.lark import GrammarError, compiled, json_of, one_of, quoted
from serve_app.text.grammars.limits import check_rules, check_size
from serve_app.text.grammars.schemas import simplified
from serve_app.types import Constraint


def constraint_grammar(constraint: Constraint) -> str:
    return compiled(constraint_source(constraint))


def constraint_source(constraint: Constraint) -> str:
    """Lark that is known to compile."""
    try:
        check_size(constraint.value)
        source = _lark(constraint)
        check_rules(source)
        compiled(source)
    except GrammarError as error:
        raise RequestError(f"Invalid '{constraint.field}': {error}", constraint.field) from None
    return source


def _lark(constraint: Constraint) -> str:
    value = constraint.value
    if constraint.kind == "json":
        return f"start: {json_of(simplified(value))}"
    if constraint.kind == "choice":
        return f"start: {one_of(map(quoted, value))}"
    if constraint.kind == "regex":
        return f"start: /{regex_to_lark(value, 'dw')}/"
    try:
        return gbnf_to_lark.any_to_lark(value)
    except Exception as error:  # its parser has no error class of its own
        raise GrammarError(first_line(error)) from None
