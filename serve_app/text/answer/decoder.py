"""Turning tokens into text as they arrive, in whole characters.

tokenizers' DecodeStream is not enough: it cannot flush, and repeats a prompt's tail when that
ends inside a character.
"""

from collections.abc import Sequence
from itertools import islice, takewhile

from serve_app.text.vocabulary import Vocabulary

_BROKEN = "\ufffd"
_CHARACTER_TOKENS = 4  # the most that one character can span
_MAX_WINDOW = 64


class IncrementalDecoder:
    """Decodes each token together with a few before it, which decide spaces and characters."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        before: Sequence[int],
        skip_special: bool,
        kept: frozenset[int] = frozenset(),
    ) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special - kept if skip_special else frozenset()
        shown = (token for token in reversed(before) if token not in self._skipped)
        self._restart(list(islice(shown, _CHARACTER_TOKENS))[::-1])
        self._sent = vocabulary.decode(self._window)  # a broken end too: it is not ours to flush
        self.is_holding = False  # a part of a character

    def push(self, token: int) -> str:
        # An id with no text would take the place of one that decides a space or a character.
        if token in self._skipped or not self._vocabulary.piece(token):
            return ""
        self._window.append(token)
        text = self._vocabulary.decode(self._window)
        self.is_holding = text.endswith(_BROKEN)
        if self.is_holding and len(self._window) < _MAX_WINDOW:
            return self._advance(text.rstrip(_BROKEN))
        new = self._advance(text.removesuffix(_BROKEN))
        self._restart(self._window)
        return new

    def push_all(self, tokens: Sequence[int]) -> str:
        """As `push` for each, and far quicker where they are whole characters."""
        has_text = self._vocabulary.piece
        shown = [token for token in tokens if token not in self._skipped and has_text(token)]
        window = [*self._window, *shown]
        text = self._vocabulary.decode(window)
        if _BROKEN in text or not text.startswith(self._sent):
            return "".join(map(self.push, shown))
        new = text[len(self._sent) :]
        self.is_holding = False
        self._restart(window)
        return new

    def flush(self) -> str:
        """Whatever is left, even if it is part of a character."""
        return self._advance(self._vocabulary.decode(self._window))

    def _advance(self, text: str) -> str:
        if self._sent.startswith(text):
            return ""
        same = len(list(takewhile(bool, map(str.__eq__, self._sent, text))))
        self._sent = text
        return text[same:]

    def _restart(self, tokens: list[int]) -> None:
        """Keep a short tail that starts on a character, and take its text as sent."""
        for size in range(1, _CHARACTER_TOKENS + 1):
            self._window = tokens[-size:]
            text = self._vocabulary.decode(self._window)
            if text and not text.startswith(_BROKEN):
                break
        self._sent = text.removesuffix(_BROKEN)
