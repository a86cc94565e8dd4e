"""From text or chat messages to token ids, with the model's own tokenizer and template."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from serve_app.catalog import ModelSpec
from serve_app.errors import SetupError, TooLargeError, context_overflow, first_line
from serve_app.text.grammars.constraints import constraint_grammar
from serve_app.text.inputs import InputEncoder
from serve_app.text.prompt.chat import ChatEncoder
from serve_app.text.prompt.infill import InfillEncoder
from serve_app.text.prompt.messages import parts
from serve_app.text.prompt.processors import load_processor
from serve_app.text.vocabulary import VocabularyData, sentencepiece_bytes
from serve_app.types import Chat, Constraint, Encoded, Prompt, Text
from serve_app.weights.files import read_json
from serve_app.weights.gguf.files import GgufFiles

# Tokenizing takes some 130 bytes of memory a character, and cannot be interrupted.
_MAX_CHARACTERS = 2 << 20
_MAX_CHARACTERS_A_TOKEN = 8  # of the context, for a model that has room for more than that


class Encoder:
    """One model's tokenizer, with all that turns a prompt into its token ids."""

    def __init__(self, spec: ModelSpec) -> None:
        folder = spec.tokenizer.folder()
        trust = spec.config.trust_remote_code
        try:
            self._processor: Any = _loader(spec)(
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
        self._chat = ChatEncoder(spec, self._processor, self._tokenizer, self._check_length)
        self._infill = InfillEncoder(self._tokenizer)
        self._longest_token = max(map(len, spellings))
        self._max_characters = max(_MAX_CHARACTERS, _MAX_CHARACTERS_A_TOKEN * spec.card.max_context)
        self._tokenizer.model_max_length = 2**62  # we check lengths; spare the log
        self.inputs = _input_encoder(self._tokenizer, spec)

    def vocabulary_data(self) -> VocabularyData:
        tokenizer = self._tokenizer
        marked = (i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
        special = frozenset([*marked, *tokenizer.all_special_ids])
        tokens = self._pieces or tokenizer.backend_tokenizer.to_str()
        return VocabularyData(tokens, special, tokenizer.eos_token_id)

    def encode(self, prompt: Prompt, constraint: Constraint | None = None) -> Encoded:
        """Whether the result fits the context is the caller's to check."""
        if isinstance(prompt, Chat):
            self._check_length(_text_length(prompt), "messages")
            return self._chat.encode(prompt, constraint)
        if isinstance(prompt, list):
            encoded = Encoded(prompt)
        elif prompt.suffix:
            self._check_length(len(prompt.text) + len(prompt.suffix), "prompt")
            encoded = self._infill.encode(prompt)
        else:
            encoded = Encoded(self._encode_text(prompt))
        return replace(encoded, grammar=constraint_grammar(constraint) if constraint else None)

    def tokenize(self, text: Text) -> list[int]:
        """As `encode`, also for text that is longer than the context."""
        self._check_size(len(text.text), "prompt")
        return list(self._tokenizer.encode(text.text, add_special_tokens=text.add_special_tokens))

    def info(self) -> dict[str, Any]:
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        tokens = {name: getattr(self._tokenizer, name) for name in names}
        return {
            **tokens,
            "tokenizer_class": type(self._tokenizer).__name__,
            "chat_template": self._chat.template,
            "tool_format": None if self.inputs else self._chat.formats.tools.name,
        }

    def _encode_text(self, prompt: Text) -> list[int]:
        if prompt.keep_last is None:
            self._check_length(len(prompt.text), "prompt")
            return self.tokenize(prompt)
        characters = min((prompt.keep_last + 2) * self._longest_token, self._max_characters)
        tail = prompt.text[-characters:]
        tokens = self.tokenize(replace(prompt, text=tail))
        if len(tokens) <= prompt.keep_last:
            return tokens
        keeps_bos = tokens[0] == self._tokenizer.bos_token_id and prompt.keep_last > 1
        bos = tokens[:1] if keeps_bos else []
        return bos + tokens[len(tokens) - prompt.keep_last + len(bos) :]

    def _check_length(self, characters: int, field: str) -> None:
        fewest = characters // self._longest_token
        limit = self._spec.card.max_context
        if fewest > limit:
            raise context_overflow(limit, f"at least {fewest}", field)
        self._check_size(characters, field)

    def _check_size(self, characters: int, field: str) -> None:
        if characters > self._max_characters:
            problem = f"'{field}' has {characters} characters, and the limit is"
            raise TooLargeError(f"{problem} {self._max_characters}.", field)


def tool_format_name(spec: ModelSpec) -> str:
    """As /status shows it. This loads the tokenizer, and raises SetupError if that fails."""
    return str(Encoder(spec).info()["tool_format"] or "-")


def _loader(spec: ModelSpec) -> Callable[..., Any]:
    if spec.sees_images:
        return load_processor
    # AutoTokenizer would replace how some families split a text, whatever the file says.
    kind = PreTrainedTokenizerFast if isinstance(spec.tokenizer, GgufFiles) else AutoTokenizer
    load: Callable[..., Any] = kind.from_pretrained
    return load


def _input_encoder(tokenizer: Any, spec: ModelSpec) -> InputEncoder | None:
    if not spec.pooling:
        return None
    if not tokenizer.is_fast:
        raise SetupError(f"to {spec.card.task}, it needs a tokenizer.json; see 'tokenizer'")
    own = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    has_token_types = "token_type_ids" in tokenizer.model_input_names
    return InputEncoder(own, spec.card, spec.pooling, spec.config.truncate, has_token_types)


def _unstated_bos(folder: Path) -> dict[str, bool]:
    """A bare tokenizer.model does not say that Llama's texts begin with a BOS."""
    stated = "add_bos_token" in read_json(folder / "tokenizer_config.json", required=False)
    family = read_json(folder / "config.json", required=False).get("model_type")
    if stated or (folder / "tokenizer.json").exists() or family not in ("llama", "mistral"):
        return {}
    return {"add_bos_token": True}


def _text_length(chat: Chat) -> int:
    contents = [message.get("content") or "" for message in chat.messages]
    texts = sum(1 + len(part.get("text", "")) for content in contents for part in parts(content))
    calls = [call["function"] for m in chat.messages for call in m.get("tool_calls", ())]
    tools = chat.tools.offered if chat.tools and chat.tools.choice != "none" else ()
    return texts + sum(len(str(item)) for item in (*calls, *tools))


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
