"""Which tool and reasoning formats a model writes."""

from typing import Any

from serve_app.markup.reasoning_formats import REASONING_FORMATS
from serve_app.markup.syntax import has_signs
from serve_app.markup.tool_formats import REACT, TOOL_FORMATS
from serve_app.text.grammars.turns import ModelFormats
from serve_app.text.prompt.response_template import stated_reasoning_format, stated_tool_format
from serve_app.text.vocabulary import looks_like_markup


def detect_formats(chosen: str | None, template: str, tokenizer: Any) -> ModelFormats:
    """The config's choice goes first, then the checkpoint's word, then its template's signs."""
    by_signs = next((f for f in TOOL_FORMATS.values() if has_signs(template, f.signs)), REACT)
    tools = TOOL_FORMATS[chosen] if chosen else stated_tool_format(tokenizer, by_signs) or by_signs
    reasoning = stated_reasoning_format(
        tokenizer, next((f for f in REASONING_FORMATS if has_signs(template, f.signs)), None)
    )

    spelt = "\n".join([*tools.texts(), *(reasoning.texts() if reasoning else ())])
    added = tokenizer.added_tokens_decoder if tokenizer.is_fast else {}
    special = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}
    control = {
        token.content: number
        for number, token in added.items()
        if number in special or looks_like_markup(token.content)
    }
    marks = {text: number for text, number in control.items() if text in spelt}
    return ModelFormats(tools, reasoning, marks, frozenset(control.values()) - special)
