"""A tokenizer's decoding half, which needs neither transformers nor torch."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class VocabularyData(NamedTuple):
    """A vocabulary in a form that can be sent to another process."""

    # A `tokenizers` tokenizer as JSON; or, from a tokenizer written in Python, each token's bytes.
    tokens: str | list[bytes]
    special: frozenset[int]
    end_token: int | None


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    """Turns token ids into text and bytes."""

    def __init__(self, data: VocabularyData) -> None:
        self.added: dict[str, int] = {}  # tokens that were added whole, by their text
        self.special = data.special
        self.end_token = data.end_token
        self._known_pieces: dict[int, bytes] = {}
        self._pieces = data.tokens if isinstance(data.tokens, list) else None
        if isinstance(data.tokens, str):
            definition = json.loads(data.tokens)
            definition["model"]["merges"] = []  # most of its memory, and only for encoding
            self._tokenizer = Tokenizer.from_str(json.dumps(definition))
            added = self._tokenizer.get_added_tokens_decoder()
            self.added = {token.content: number for number, token in added.items()}
            self._byte_level = "ByteLevel" in json.dumps(definition["decoder"])

    def decode(self, tokens: Sequence[int]) -> str:
        if self._pieces is not None:
            return b"".join(map(self.piece, tokens)).decode(errors="replace")
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens=False)
        return text

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Empty for an id with no text."""
        if self._pieces is not None:
            return self._pieces[token] if token < len(self._pieces) else b""
        if token not in self._known_pieces:
            self._known_pieces[token] = self._look_up(token)
        return self._known_pieces[token]

    def _look_up(self, token: int) -> bytes:
        spelling: str = self._tokenizer.id_to_token(token) or ""
        if spelling in self.added:
            return spelling.encode()
        if self._byte_level:
            return bytes(_ALPHABET[letter] for letter in spelling if letter in _ALPHABET)
        return sentencepiece_bytes(spelling)


def sentencepiece_bytes(spelling: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    return spelling.replace("\u2581", " ").encode()


def looks_like_markup(added_token: str) -> bool:
    """Such a token is a control token, even if its tokenizer does not call it special."""
    return bool(re.fullmatch(r"<.+>|\[.+\]", added_token))


def grammar_tokenizer(data: VocabularyData, size: int) -> LLTokenizer:
    """The vocabulary as llguidance wants it, for a model of `size` logits."""
    vocabulary = Vocabulary(data)
    markers = {token for text, token in vocabulary.added.items() if looks_like_markup(text)}
    pieces = [vocabulary.piece(token) for token in range(max([size - 1, *markers]) + 1)]
    # A first byte of 0xFF keeps a token from matching as text.
    hidden = markers | data.special | {token for token, piece in enumerate(pieces) if not piece}
    tokens = [
        b"\xff<%d>" % token if token in hidden else piece for token, piece in enumerate(pieces)
    ]
    return LLTokenizer(TokenizerWrapper(_Pieces(tokens, data.end_token or 0)))


@dataclass
class _Pieces:
    """Each token's bytes, in the shape of tokenizer that llguidance wraps."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance tokenizes only to force text, which our grammars turn off
