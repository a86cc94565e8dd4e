"""Ending text at a stop string, without ever showing a part of one."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on up to a stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        # Where in the held text each could still start. No earlier place is tried again.
        self._starts = {stop: 0 for stop in stops if stop}
        self._held = ""
        self.matched: str | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def push(self, text: str, may_stop: bool = True) -> str:
        """Return the text that is now safe to show. With `may_stop` off, a match is just text."""
        text = self._held + text
        if may_stop:
            found = [(text.find(stop, start), stop) for stop, start in self._starts.items()]
            if hits := [hit for hit in found if hit[0] >= 0]:
                start, self.matched = min(hits)
                self.flush()
                return text[:start]
        starts = {stop: _partial_start(text, stop, start) for stop, start in self._starts.items()}
        safe = min(starts.values(), default=len(text))
        self._starts = {stop: start - safe for stop, start in starts.items()}
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        self._starts = dict.fromkeys(self._starts, 0)
        return held


def _partial_start(text: str, stop: str, earliest: int) -> int:
    """Where the longest ending of `text` starts that could still grow into `stop`."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
