"""From text or chat messages to token ids, with the model's own tokenizer and template."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from serve_app.errors import RequestError, SetupError, context_overflow, first_line
from serve_app.types import Chat


class Encoder:
    def __init__(self, folder: Path, max_context: int) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # transformers raises many kinds for a bad folder
            raise SetupError(
                f"cannot load a tokenizer from {folder}: {first_line(error)}"
            ) from None
        spellings = self._tokenizer.get_vocab()
        if len(spellings) <= len(self._tokenizer.get_added_vocab()):
            raise SetupError(f"{folder} has no tokenizer.json")
        self._max_context = max_context
        self._longest_token = max(map(len, spellings))
        self._tokenizer.model_max_length = 2**62  # the service checks lengths; spare the log

    def decoding_half(self) -> tuple[str, int | None]:
        """The arguments of `Vocabulary`."""
        return self._tokenizer.backend_tokenizer.to_str(), self._tokenizer.eos_token_id

    def encode(self, prompt: str | Chat) -> list[int]:
        field = "prompt" if isinstance(prompt, str) else "messages"
        fewest = text_length(prompt) // self._longest_token
        if fewest > self._max_context:
            raise context_overflow(self._max_context, f"at least {fewest}", field)
        tokens: list[int] = (
            self._tokenizer.encode(prompt) if isinstance(prompt, str) else self._encode_chat(prompt)
        )
        if len(tokens) > self._max_context:
            raise context_overflow(self._max_context, len(tokens), field)
        return tokens

    def _encode_chat(self, chat: Chat) -> Any:
        if not self._tokenizer.chat_template:
            raise RequestError("This model has no chat template; use /v1/completions.", "messages")
        try:
            return self._tokenizer.apply_chat_template(
                [dict(message) for message in chat.messages],
                add_generation_prompt=True,
                sanitize_control_tokens=True,
                return_dict=False,
            )
        except (TemplateError, TypeError) as error:
            problem = f"The model's chat template refused 'messages': {first_line(error)}"
            raise RequestError(problem, "messages") from None


def text_length(prompt: str | Chat) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(1 + len(message.get("content") or "") for message in prompt.messages)
