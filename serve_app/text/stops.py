"""Ending text at a stop string, without ever showing a part of one."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None
        self.rest = ""  # what came after the match

    def push(self, text: str, may_stop: bool = True) -> str:
        """Return the text that is now safe to show. With `may_stop` off, a match is just text."""
        old, text = len(self._held), self._held + text
        if may_stop:
            found = [(text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops]
            if hits := [hit for hit in found if hit[0] >= 0]:
                start, self.matched = min(hits)
                self._held, self.rest = "", text[start + len(self.matched) :]
                return text[:start]
        safe = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` starts that could still grow into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
