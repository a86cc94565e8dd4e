"""From a chat to its token ids, the grammar of its answer, and how to read that answer."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from serve_app.catalog import ModelSpec
from serve_app.text.grammars.calls import signatures
from serve_app.text.grammars.schemas import parameter_types
from serve_app.text.grammars.turns import Thinking, Turn, turn_grammar
from serve_app.text.prompt.detection import detect_formats
from serve_app.text.prompt.template import CheckLength, JinjaTemplate, PlainTemplate
from serve_app.text.prompt.tool_text import ToolText
from serve_app.types import Chat, Constraint, Encoded, Markup

logger = logging.getLogger(__name__)

_TAIL_TOKENS = 32  # enough for any mark, even at a token a letter


class ChatEncoder:
    """Encodes the chats of one model."""

    def __init__(
        self, spec: ModelSpec, processor: Any, tokenizer: Any, check_length: CheckLength
    ) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self.template = spec.chat_template or processor.chat_template or tokenizer.chat_template
        # Some models have one template for tools and another for the rest.
        sources: dict[str, Any] = (
            self.template if isinstance(self.template, dict) else {"default": self.template}
        )
        usual = sources.get("default") or next(iter(sources.values()))
        for_tools = sources.get("tool_use", usual)
        self.formats = detect_formats(spec.config.tool_format, for_tools or "", tokenizer)
        self._without_tools: JinjaTemplate | PlainTemplate
        self._with_tools: JinjaTemplate | PlainTemplate
        if usual:
            text = ToolText(self.formats.tools, self.formats.marks)
            self._without_tools = JinjaTemplate(spec, processor, usual, text, False, check_length)
            self._with_tools = JinjaTemplate(spec, processor, for_tools, text, True, check_length)
        else:
            _report_missing_template(spec)
            text = ToolText(self.formats.tools, marks=())
            self._with_tools = self._without_tools = PlainTemplate(
                spec, tokenizer, text, check_length
            )

    def encode(self, chat: Chat, constraint: Constraint | None) -> Encoded:
        tools = chat.tools if chat.may_call_tools else None
        template = self._with_tools if tools else self._without_tools
        prompt = template.encode(self._with_thinking_switch(chat), tools.offered if tools else [])
        turn = Turn(
            self._thinking(chat, prompt), constraint, tools, signatures(tools) if tools else []
        )
        if self._can_begin_call(turn):
            # Saves the model some steps, and spells the start in the tokens that it knows.
            turn = replace(turn, written=self.formats.tools.syntaxes[0].head.rstrip(" "))
            prompt = self._extended(prompt, turn.written)
        return replace(
            prompt,
            stop=() if constraint else prompt.stop,
            grammar=turn_grammar(self.formats, turn),
            markup=self._markup(turn),
        )

    def _with_thinking_switch(self, chat: Chat) -> Chat:
        options = chat.template_options
        if not self.formats.reasoning or "enable_thinking" not in options:
            return chat
        switch = {self.formats.reasoning.switch: options["enable_thinking"]}
        return replace(chat, template_options={**switch, **options})

    def _thinking(self, chat: Chat, prompt: Encoded) -> Thinking:
        reasoning = self.formats.reasoning
        if reasoning is None:
            return "over"
        tail = self._tokenizer.decode(prompt.tokens[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(reasoning.opening.rstrip()):
            return "begun"
        return "over" if chat.continue_final or tail.endswith(reasoning.closing) else "possible"

    def _can_begin_call(self, turn: Turn) -> bool:
        is_forced = turn.tools is not None and turn.tools.choice == "required"
        return is_forced and turn.thinking == "over" and not self._spec.card.encoder_decoder

    def _markup(self, turn: Turn) -> Markup:
        reasoning = self.formats.reasoning
        if turn.constraint and turn.thinking == "over":  # the client's form may look like a mark
            reasoning = None
        marks = [*(reasoning.texts() if reasoning else ())]
        if turn.tools:
            marks += self.formats.tools.texts()
        spelt = "\n".join(marks)
        return Markup(
            reasoning,
            self.formats.tools if turn.tools else None,
            {tool.name: parameter_types(tool.schema) for tool in turn.signatures},
            parallel=turn.tools.parallel if turn.tools else True,
            prefill=reasoning.opening if reasoning and turn.thinking == "begun" else turn.written,
            tokens=frozenset(token for text, token in self.formats.marks.items() if text in spelt),
        )

    def _extended(self, prompt: Encoded, text: str) -> Encoded:
        tokens = [*prompt.tokens, *self._continuation(text)]
        media = {name: _padded(name, array, len(tokens)) for name, array in prompt.media.items()}
        return replace(prompt, tokens=tokens, media=media)

    def _continuation(self, text: str) -> list[int]:
        """Tokens for more text, with none of the space that SentencePiece puts at a start."""
        newline = self._tokenizer.encode("\n", add_special_tokens=False)
        both = self._tokenizer.encode(f"\n{text}", add_special_tokens=False)
        if both[: len(newline)] == newline:
            return list(both[len(newline) :])
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def _report_missing_template(spec: ModelSpec) -> None:
    if spec.card.task == "generate" and not spec.card.encoder_decoder:
        logger.warning(
            "%s has no chat template, so chats are written with plain labels such as 'User:'. "
            "If it was tuned on a prompt, set 'chat_template' to alpaca, llama-2 or a Jinja file.",
            spec.card.name,
        )


def _padded(name: str, array: Any, length: int) -> Any:
    """Arrays with an entry for each token must cover those that were added."""
    per_token = name.endswith("token_type_ids")
    return np.pad(array, ((0, 0), (0, length - array.shape[1]))) if per_token else array
