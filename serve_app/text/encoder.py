"""From text or chat messages to token ids, with the model's own tokenizer and template."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AutoProcessor, AutoTokenizer

from serve_app.catalog import ModelSpec
from serve_app.errors import RequestError, SetupError, context_overflow, first_line
from serve_app.text.images import load_image
from serve_app.text.vocabulary import VocabularyData, sentencepiece_bytes
from serve_app.types import Chat, Encoded
from serve_app.weights.checkpoint import read_json

MAX_IMAGES = 16


class Encoder:
    def __init__(self, spec: ModelSpec) -> None:
        folder, trust = spec.tokenizer.folder(), spec.config.trust_remote_code
        try:
            auto_class = AutoProcessor if spec.sees_images else AutoTokenizer
            self._processor: Any = auto_class.from_pretrained(
                folder, trust_remote_code=trust, **_unstated_bos(folder)
            )
        except Exception as error:  # transformers raises many kinds for a bad folder
            raise SetupError(
                f"cannot load a tokenizer from {folder}: {first_line(error)}"
            ) from None
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        spellings = self._tokenizer.get_vocab()
        if len(spellings) <= len(self._tokenizer.get_added_vocab()) + 1:
            raise SetupError(f"{folder} has no tokenizer; name one with 'tokenizer'")
        self._spec = spec
        self._pieces = None if self._tokenizer.is_fast else _pieces(self._tokenizer)
        self._template = (
            spec.chat_template or self._processor.chat_template or self._tokenizer.chat_template
        )
        self._processor.chat_template = self._template
        self._longest_token = max(map(len, spellings))
        self._tokenizer.model_max_length = 2**62  # we check lengths; spare the log

    def vocabulary_data(self) -> VocabularyData:
        tokenizer = self._tokenizer
        marked = (i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
        special = frozenset([*marked, *tokenizer.all_special_ids])
        tokens = self._pieces or tokenizer.backend_tokenizer.to_str()
        return VocabularyData(tokens, special, tokenizer.eos_token_id)

    def encode(self, prompt: str | Chat) -> Encoded:
        field, limit = (
            "prompt" if isinstance(prompt, str) else "messages",
            self._spec.card.max_context,
        )
        fewest = _text_length(prompt) // self._longest_token
        if fewest > limit:
            raise context_overflow(limit, f"at least {fewest}", field)
        encoded = (
            Encoded(self._tokenizer.encode(prompt))
            if isinstance(prompt, str)
            else self._chat(prompt)
        )
        if len(encoded.tokens) > limit:
            raise context_overflow(limit, len(encoded.tokens), field)
        return encoded

    def _chat(self, chat: Chat) -> Encoded:
        images = sum(part["type"] == "image" for m in chat.messages for part in _parts(m))
        sees = self._template and self._processor is not self._tokenizer
        if images > (MAX_IMAGES if sees else 0):
            allowed = f"at most {MAX_IMAGES}" if sees else "no"
            raise RequestError(f"This model takes {allowed} images in 'messages'.", "messages")
        if not self._template:
            return self._plain_chat(chat)
        messages = [self._with_images(m) if sees else dict(m) for m in chat.messages]
        try:
            inputs = self._processor.apply_chat_template(
                messages,
                add_generation_prompt=True,
                sanitize_control_tokens=True,
                tokenize=True,
                return_dict=True,
                return_tensors="np",
            )
        except (TemplateError, TypeError, ValueError) as error:
            problem = f"The model's chat template refused 'messages': {first_line(error)}"
            raise RequestError(problem, "messages") from None
        tokens = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        return Encoded(tokens, {k: np.asarray(v) for k, v in inputs.items()} if images else {})

    def _with_images(self, message: Mapping[str, Any]) -> dict[str, Any]:
        hosts = self._spec.config.image_hosts
        # Decoded here: given a URL, transformers would fetch it, or open it as a path.
        parts = [
            {"type": "image", "image": load_image(part["url"], hosts)} if "url" in part else part
            for part in _parts(message)
        ]
        return {**message, "content": parts}

    def _plain_chat(self, chat: Chat) -> Encoded:
        """For models with no template. docs/models.md shows it."""
        if self._spec.card.encoder_decoder and len(chat.messages) == 1:
            text = chat.messages[0]["content"]
        else:
            turns = (f"{m['role'].capitalize()}: {m['content']}\n\n" for m in chat.messages)
            text = f"{''.join(turns)}Assistant:"
        tokens = self._tokenizer.encode(text, split_special_tokens=True)
        return Encoded(tokens, stop=["\n\nUser:", "\nUser:"])


def _unstated_bos(folder: Path) -> dict[str, bool]:
    """A bare tokenizer.model does not say that Llama's texts begin with a BOS."""
    stated = "add_bos_token" in read_json(folder / "tokenizer_config.json", required=False)
    family = read_json(folder / "config.json", required=False).get("model_type")
    if stated or (folder / "tokenizer.json").exists() or family not in ("llama", "mistral"):
        return {}
    return {"add_bos_token": True}


def _parts(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text_length(prompt: str | Chat) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(1 + len(part.get("text", "")) for m in prompt.messages for part in _parts(m))


def _pieces(tokenizer: Any) -> list[bytes]:
    """Each token's bytes. Tokenizers written in Python spell them in one of three ways."""
    spellings = [tokenizer.convert_ids_to_tokens(token) or "" for token in range(len(tokenizer))]
    sample = tokenizer.encode("a b é 你", add_special_tokens=False)
    want = tokenizer.decode(sample, skip_special_tokens=True).split()
    for spell in (sentencepiece_bytes, lambda text: text.encode("latin-1", "replace")):
        pieces = [text if isinstance(text, bytes) else spell(text) for text in spellings]
        shown = (pieces[token] for token in sample if token not in tokenizer.all_special_ids)
        if b"".join(shown).decode(errors="replace").split() == want:
            return pieces
    raise SetupError("its tokenizer cannot be streamed; name another with 'tokenizer'")
