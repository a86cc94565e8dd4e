"""From a chat to token ids: its template, its tools and its images."""

import copy
import hashlib
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from serve_app.catalog import ModelSpec
from serve_app.errors import RequestError, first_line
from serve_app.text.grammars import constraint_grammar, tools_grammar
from serve_app.text.images import load_image
from serve_app.text.reader import END_THINK, THINK
from serve_app.text.tools import react
from serve_app.text.tools.formats import FORMATS, format_of
from serve_app.types import Chat, Constraint, Encoded, Markup, Tool, Tools

# A template's options are passed as keyword arguments, where these would mean something else.
_NOT_OPTIONS = re.compile(
    r"self|conversations?|messages|tools|chat_template|tokenize|padding|truncation|max_length"
    r"|add_generation_prompt|continue_final_message|sanitize_control_tokens|return_.*|.*_kwargs"
)
_PLAIN_STOPS = ("\n\nUser:", "\nUser:")


class ChatEncoder:
    def __init__(
        self,
        spec: ModelSpec,
        processor: Any,
        tokenizer: Any,
        check_length: Callable[[int, str], None],
    ) -> None:
        self._check_length = check_length
        self._spec, self._processor, self._tokenizer = spec, processor, tokenizer
        self.template = spec.chat_template or processor.chat_template or tokenizer.chat_template
        processor.chat_template = self.template
        # A copy, since splitting special tokens flips a switch that other threads would see.
        self._plain_tokenizer = tokenizer if self.template else copy.deepcopy(tokenizer)
        # Some models have one template for tools and another for the rest.
        text = (
            " ".join(self.template.values()) if isinstance(self.template, dict) else self.template
        )
        self._format_name, self._reasons = format_of(text), END_THINK in (text or "")
        self._sees = bool(self.template) and processor is not tokenizer

    def encode(self, chat: Chat, constraint: Constraint | None) -> Encoded:
        tools = chat.tools if chat.tools and chat.tools.choice != "none" else None
        grammar = self._grammar(tools, constraint)
        tokens, media = self._render(chat, tools, constrained=grammar is not None)
        opening = ""
        if self._reasons and self._tokenizer.decode(tokens[-4:]).rstrip().endswith(THINK):
            opening = THINK
        extra = ""
        if grammar and opening:  # a grammar leaves no room for thinking
            extra, opening = f"{END_THINK}\n\n", ""
        if tools and tools.choice == "required":
            format = FORMATS[self._format_name]
            opening = format.opening
            extra += "" if format.bare else opening
        if extra and not self._spec.card.encoder_decoder:
            tokens += self._continuation(extra)
            media = {name: _extend(name, array, len(tokens)) for name, array in media.items()}
        markup = Markup(reasons=self._reasons and not grammar, opening=opening)
        stop = [] if self.template or grammar else [*_PLAIN_STOPS]
        if tools:
            names = [tool.name for tool in tools.offered]
            markup = Markup(self._format_name, names, tools.parallel, markup.reasons, opening)
        return Encoded(tokens, media, stop, grammar, markup)

    def _grammar(self, tools: Tools | None, constraint: Constraint | None) -> str | None:
        if tools and (
            tools.choice == "required" or constraint or any(t.strict for t in tools.offered)
        ):
            added = self._tokenizer.get_added_vocab()
            return tools_grammar(tools, FORMATS[self._format_name], added, constraint)
        return constraint_grammar(constraint) if constraint else None

    def _continuation(self, text: str) -> list[int]:
        """Tokens for more text, with none of the space that SentencePiece puts at a start."""
        newline, both = (
            self._tokenizer.encode(t, add_special_tokens=False) for t in ("\n", f"\n{text}")
        )
        follows = both[: len(newline)] == newline
        return list(
            both[len(newline) :]
            if follows
            else self._tokenizer.encode(text, add_special_tokens=False)
        )

    def _render(
        self, chat: Chat, tools: Tools | None, constrained: bool
    ) -> tuple[list[int], dict[str, Any]]:
        images = sum(
            part["type"] == "image" for message in chat.messages for part in parts(message)
        )
        if images > (most := self._spec.limits.images * self._sees):
            allowed = f"at most {most}" if most else "no"
            raise RequestError(f"This model takes {allowed} images in 'messages'.", "messages")
        if reserved := [*filter(_NOT_OPTIONS.fullmatch, chat.template_options)]:
            field = "chat_template_kwargs"
            raise RequestError(f"'{field}' may not set {min(reserved)!r}.", field)
        offered = tools.offered if tools else []
        options: dict[str, Any] = (
            {"enable_thinking": False} if constrained and self._reasons else {}
        )
        options = {**options, **chat.template_options}
        if self._format_name == "react":
            messages = react.without_tool_messages(chat.messages, offered)
        else:
            messages = [self._with_call_ids(message) for message in chat.messages]
            options["tools"] = [_definition(tool) for tool in offered] or None
        if not self.template:
            return self._plain(messages, chat), {}
        try:
            render = partial(
                self._processor.apply_chat_template,
                [self._with_images(message) for message in messages] if self._sees else messages,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final,
                continue_final_message=chat.continue_final,
                **options,
            )
            if _optional_length(chat) > self._spec.card.max_context:
                self._check_length(len(render(tokenize=False)), "messages")
            inputs = render(
                sanitize_control_tokens=True,
                tokenize=True,
                return_dict=True,
                return_tensors="np",
            )
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"The model's chat template refused 'messages': {first_line(error)}"
            raise RequestError(problem, "messages") from None
        tokens = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        return tokens, {name: np.asarray(array) for name, array in inputs.items()} if images else {}

    def _with_call_ids(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Mistral's templates take only ids of nine letters and digits."""

        def short(call_id: str) -> str:
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]

        changed = dict(message)
        if self._format_name.startswith("mistral"):
            if "tool_call_id" in message:
                changed["tool_call_id"] = short(message["tool_call_id"])
            if calls := message.get("tool_calls"):
                changed["tool_calls"] = [{**call, "id": short(call["id"])} for call in calls]
        return changed

    def _with_images(self, message: Mapping[str, Any]) -> dict[str, Any]:
        allowed = self._spec.config.image_hosts, self._spec.limits.image_pixels
        # Decoded here: given a URL, transformers would fetch it, or open it as a path.
        content = [
            {"type": "image", "image": load_image(part["url"], *allowed)} if "url" in part else part
            for part in parts(message)
        ]
        return {**message, "content": content}

    def _plain(self, messages: list[dict[str, Any]], chat: Chat) -> list[int]:
        """For models with no template. docs/models.md shows it."""
        text = "\n\n".join(f"{m['role'].capitalize()}: {m['content']}" for m in messages)
        if self._spec.card.encoder_decoder and len(messages) == 1:
            text = messages[0]["content"]
        elif chat.add_generation_prompt and not chat.continue_final:
            text += "\n\nAssistant:"
        self._check_length(len(text), "messages")
        return list(self._plain_tokenizer.encode(text, split_special_tokens=True))


def parts(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _optional_length(chat: Chat) -> int:
    """Of the texts that only some templates write, so that only rendering shows their cost."""
    fields = ("name", "reasoning_content", "tool_call_id")
    texts = [message.get(field, "") for message in chat.messages for field in fields]
    texts += [call["id"] for message in chat.messages for call in message.get("tool_calls", ())]
    return sum(map(len, texts)) + len(str(chat.template_options))


def _definition(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _extend(name: str, array: Any, length: int) -> Any:
    """Arrays with an entry for each token must cover those that were added."""
    per_token = name.endswith("token_type_ids")
    return np.pad(array, ((0, 0), (0, length - array.shape[1]))) if per_token else array
