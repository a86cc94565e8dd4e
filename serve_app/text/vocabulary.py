"""A tokenizer's decoding half, which needs neither transformers nor torch."""

import json
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, serialized: str, end_token: int | None = None) -> None:
        self.end_token = end_token
        self._tokenizer = Tokenizer.from_str(serialized)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self._added.items() if added.special)
        self._byte_level = "ByteLevel" in json.dumps(json.loads(serialized)["decoder"])

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens=False)
        return text

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Empty for an id with no text."""
        spelling: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return spelling.encode()
        if self._byte_level:
            return bytes(_ALPHABET[letter] for letter in spelling if letter in _ALPHABET)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("\u2581", " ").encode()
