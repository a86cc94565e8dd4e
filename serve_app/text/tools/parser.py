"""Reading tool calls as they stream, once their opening has been seen."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from serve_app.text.tools.formats import ToolFormat
from serve_app.types import CallDelta

_DECODER = json.JSONDecoder()
_MAX_LATE_TRIES = 64
_MAX_HEAD = 512  # characters before a call's arguments; or each token would reread all before it


class CallParser:
    """A call whose name comes first is streamed. Others are read at the end."""

    def __init__(self, format: ToolFormat, names: Sequence[str], parallel: bool) -> None:
        self._format, self._names, self._parallel = format, names, parallel
        self.count = 0
        self.done = False  # no more calls are wanted
        self._unread = ""
        self._between = False
        self._arguments: _JsonObject | None = None

    @property
    def inside_call(self) -> bool:
        return self._arguments is not None

    def push(self, text: str) -> Iterator[CallDelta]:
        self._unread += text
        while self._unread and not self.done:
            if self._arguments:
                size = self._arguments.take(self._unread)
                yield CallDelta(self.count - 1, arguments=self._unread[:size])
                if self._arguments.closed:
                    self._arguments, self._between, self.done = None, True, not self._parallel
            elif self._between:
                if not (found := self._format.next_call.search(self._unread)):
                    self._unread = self._unread[-_MAX_HEAD:]
                    return
                size, self._between = found.end(), False
            else:
                head = self._format.head.match(self._unread, 0, _MAX_HEAD)
                if not head or head[1] not in self._names:
                    return
                size, self._arguments = head.end(), _JsonObject()
                yield self._start(head[1])
            self._unread = self._unread[size:]

    def finish(self, cut_short: bool) -> list[CallDelta]:
        """Calls in what is left: those with their arguments first, or with none."""
        if self._between or self.done or self.inside_call or cut_short:
            return []
        found = [(name, value) for name, value in self._late_calls() if name in self._names]
        return [
            self._start(
                name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            )
            for name, value in found[: None if self._parallel else 1]
        ]

    def _start(self, name: str, arguments: str = "") -> CallDelta:
        self.count += 1
        return CallDelta(self.count - 1, name, arguments)

    def _late_calls(self) -> Iterator[tuple[Any, Any]]:
        if bare := re.fullmatch(
            r"\s*([\w.-]+)\s*(?:Action Input:\s*+(?:None|null)?\s*)?", self._unread
        ):
            yield bare[1], {}
        start = 0
        for _ in range(_MAX_LATE_TRIES):
            start = self._unread.find("{", start)
            if start < 0:
                return
            try:
                call, start = _DECODER.raw_decode(self._unread, start)
            except (ValueError, RecursionError):
                return
            yield call.get("name"), call.get("arguments") or call.get("parameters") or {}


class _JsonObject:
    """Finds where an object ends."""

    def __init__(self) -> None:
        self.closed = False
        self._depth, self._in_string, self._escaped = 0, False, False

    def take(self, text: str) -> int:
        """How many characters of `text` are part of the object."""
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.closed = True
                    return index + 1
        return len(text)
