"""Rendering any chat with a model's own template, or with plain labels if it has none."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from serve_app.catalog import ModelSpec
from serve_app.errors import RequestError, first_line
from serve_app.text.prompt.chat_images import with_loaded_images
from serve_app.text.prompt.messages import Message, parts
from serve_app.text.prompt.probes import TemplateFit
from serve_app.text.prompt.processors import spelt_token
from serve_app.text.prompt.rewrites import tidy
from serve_app.text.prompt.tool_text import ToolText, definition
from serve_app.types import Chat, Encoded, Tool

CheckLength = Callable[[int, str], None]  # of a text in characters, with the request's field

# A template's options are passed as keyword arguments, where these would mean something else.
_NOT_OPTIONS = re.compile(
    r"self|conversations?|messages|tools|chat_template|tokenize|padding|truncation|max_length"
    r"|add_generation_prompt|continue_final_message|sanitize_control_tokens|return_.*|.*_kwargs"
)
_PLAIN_STOPS = ("\n\nUser:", "\nUser:")


class JinjaTemplate:
    """One chat template, for chats with tools or for those without."""

    def __init__(
        self,
        spec: ModelSpec,
        processor: Any,
        source: str,
        tool_text: ToolText,
        with_tools: bool,
        check_length: CheckLength,
    ) -> None:
        self._spec = spec
        self._processor = processor
        self._source = tool_text.wrapped(source)
        self._tool_text = tool_text
        self._check_length = check_length
        self._sees_images = hasattr(processor, "tokenizer")
        render = partial(self._apply, tokenize=False, add_generation_prompt=True)
        self._fit = TemplateFit(render, tool_text, with_tools)

    def encode(self, chat: Chat, tools: Sequence[Tool]) -> Encoded:
        if reserved := [*filter(_NOT_OPTIONS.fullmatch, chat.template_options)]:
            field = "chat_template_kwargs"
            raise RequestError(f"'{field}' may not set {min(reserved)!r}.", field)
        messages = tidy(with_loaded_images(chat.messages, self._spec, self._sees_images))
        if tools and self._fit.lists_tools:
            with suppress(_TemplateError):  # some fail on schemas that their authors did not expect
                return self._encode(chat, messages, [definition(tool) for tool in tools])
        if tools:
            messages = self._tool_text.with_instructions(messages, tools)
        try:
            return self._encode(chat, messages, self._fit.no_tools)
        except _TemplateError as error:
            problem = f"The model's chat template refused 'messages': {error}"
            raise RequestError(problem, "messages") from None

    def _encode(self, chat: Chat, messages: list[Message], tools: list[Any] | None) -> Encoded:
        messages = self._fit.rewrite(messages)
        render = partial(
            self._apply,
            messages,
            tools,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final,
            continue_final_message=chat.continue_final,
            **chat.template_options,
        )
        if _optional_length(chat) > self._spec.card.max_context:
            self._check_length(len(render(tokenize=False)), "messages")
        if not self._sees_images:
            return Encoded(render(tokenize=True, return_dict=False, sanitize_control_tokens=True))
        tokenize = partial(render, tokenize=True, return_dict=True, return_tensors="np")
        inputs = self._process(tokenize, [messages, tools, chat.template_options])
        tokens = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        if not any("image" in part for message in messages for part in parts(message["content"])):
            return Encoded(tokens)
        return Encoded(tokens, {name: np.asarray(array) for name, array in inputs.items()})

    def _process(self, tokenize: Callable[..., Any], texts: Any) -> Any:
        """Some processors fail when asked to keep control tokens as text, so ask only if needed."""
        token = spelt_token(self._processor.tokenizer, texts)
        if token is None:
            return tokenize(sanitize_control_tokens=False)
        try:
            return tokenize(sanitize_control_tokens=True)
        except _TemplateError:
            tokenize(tokenize=False)  # raises if the template itself is at fault
            raise _TemplateError(f"its processor cannot take {token!r} as text") from None

    def _apply(self, messages: list[Message], tools: list[Any] | None, /, **options: Any) -> Any:
        if self._sees_images:
            messages = [message | {"content": parts(message["content"])} for message in messages]
        try:
            return self._processor.apply_chat_template(
                messages, tools=tools, chat_template=self._source, **options
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise _TemplateError(self._tool_text.without_secret(first_line(error))) from None


class PlainTemplate:
    """What a model with no chat template gets. docs/models.md shows it."""

    def __init__(
        self, spec: ModelSpec, tokenizer: Any, tool_text: ToolText, check_length: CheckLength
    ) -> None:
        self._spec = spec
        # A copy, since splitting special tokens flips a switch that other threads would see.
        self._tokenizer = copy.deepcopy(tokenizer)
        self._tool_text = tool_text
        self._check_length = check_length

    def encode(self, chat: Chat, tools: Sequence[Tool]) -> Encoded:
        messages = tidy(with_loaded_images(chat.messages, self._spec, sees_images=False))
        if tools:
            messages = self._tool_text.with_instructions(messages, tools)
        messages = self._tool_text.results_as_text(self._tool_text.calls_as_text(messages))
        text = "\n\n".join(f"{m['role'].capitalize()}: {m['content']}" for m in messages)
        if self._spec.card.encoder_decoder and len(messages) == 1:
            text = messages[0]["content"]
        elif chat.add_generation_prompt and not chat.continue_final:
            text += "\n\nAssistant:"
        self._check_length(len(text), "messages")
        tokens = self._tokenizer.encode(text, split_special_tokens=True)
        return Encoded(list(tokens), stop=_PLAIN_STOPS)


class _TemplateError(Exception):
    """A template, or the processor around it, has failed on a chat."""


def _optional_length(chat: Chat) -> int:
    """Of the texts that only some templates write, so that only rendering shows their cost."""
    fields = ("name", "reasoning_content", "tool_call_id")
    texts = [message.get(field, "") for message in chat.messages for field in fields]
    texts += [call["id"] for message in chat.messages for call in message.get("tool_calls", ())]
    return sum(map(len, texts)) + len(str(chat.template_options))
