"""Splitting an answer's text into reasoning, plain text and tool calls, as it streams."""

from collections.abc import Callable

from serve_app.text.stops import StopFilter
from serve_app.text.tools.formats import FORMATS
from serve_app.text.tools.parser import CallParser
from serve_app.text.tools.react import FINAL, OBSERVATION, THOUGHT
from serve_app.types import Delta, Markup

THINK, END_THINK = "<think>", "</think>"


class Reader:
    """Each state is a method that takes more text. The result never depends on how it was cut."""

    def __init__(self, markup: Markup) -> None:
        self._format = FORMATS[markup.tool_format] if markup.tool_format else None
        self._calls = self._format and CallParser(self._format, markup.tools, markup.parallel)
        self._openers = [THINK] if markup.reasons else []
        self._text_ends = [self._format.opening] if self._format else []
        self._call_ends: list[str] = []
        if markup.tool_format == "react":
            self._openers += [THOUGHT, FINAL]
            self._text_ends.append(f"\n{FINAL} ")
            self._call_ends.append(OBSERVATION)  # the model would go on to invent the result
        if self._format and self._format.bare:
            self._openers.append("{")
        self.markers = [THINK, END_THINK] * markup.reasons + [
            *(self._format.markers if self._format else ())
        ]
        self._state: Callable[[str, Delta], None] = self._at_start
        self._opening = markup.opening
        self._held = ""  # by the current state
        self._spaces = ""  # at the end of the text so far, and dropped if a call follows
        self._strips = False  # whether a label came before, whose spaces are not text
        self._until = StopFilter([])

    @property
    def done(self) -> bool:
        observed = self._state == self._in_calls and self._until.matched
        return bool(self._calls and (self._calls.done or observed))

    @property
    def thinking(self) -> bool:
        return self._state == self._in_reasoning

    def push(self, text: str, delta: Delta) -> None:
        text, self._opening = self._opening + text, ""
        self._state(text, delta)

    def finish(self, delta: Delta) -> None:
        self.push("", delta)
        if self._calls and self._state == self._in_calls:
            self._held += (text := self._until.flush())
            delta.calls += self._calls.push(text)
            delta.calls += self._calls.finish(
                delta.finish_reason != "stop" or bool(delta.stop_string)
            )
            if self._calls.count:
                if delta.finish_reason == "stop" and not self._calls.inside_call:
                    delta.finish_reason = "tool_calls"
                return
        rest = self._held + self._until.flush()
        if self.thinking:
            delta.reasoning += rest
        else:  # what looked like a label, a thought or a call was the answer after all
            delta.text += self._spaces + (rest.strip() if self._state == self._in_thought else rest)

    def _enter(
        self, state: Callable[[str, Delta], None], ends: list[str], text: str, delta: Delta
    ) -> None:
        self._state, self._until, self._held = state, StopFilter(ends), ""
        state(text, delta)

    def _at_start(self, text: str, delta: Delta) -> None:
        self._held = self._held + text if self._held or not self._strips else text.lstrip()
        start, opening = self._held.lstrip(), [self._format.opening] if self._format else []
        opener = next((opener for opener in self._openers if start.startswith(opener)), None)
        if opener is None:
            if not self._held or any(opener.startswith(start) for opener in self._openers):
                return
            self._enter(self._in_text, self._text_ends, self._held, delta)
        elif opener == "{":
            self._enter(self._in_calls, [], start, delta)
        else:
            self._strips, rest = True, start.removeprefix(opener)
            self._openers = self._openers[1:] if opener == THINK else []
            if opener == THINK:
                self._enter(self._in_reasoning, [END_THINK], rest, delta)
            elif opener == THOUGHT:
                self._enter(self._in_thought, [*opening, FINAL], rest, delta)
            else:
                self._enter(self._at_start, [], rest, delta)

    def _in_reasoning(self, text: str, delta: Delta) -> None:
        delta.reasoning += self._until.push(text)
        if self._until.matched:
            self._enter(self._at_start, [], self._until.rest, delta)

    def _in_thought(self, text: str, delta: Delta) -> None:
        """Held whole, since a thought that leads to nothing is all the answer there is."""
        self._held += self._until.push(text)
        if self._until.matched:
            delta.reasoning += self._held.strip()
            rest = (
                self._until.rest
                if self._until.matched == FINAL
                else self._until.matched + self._until.rest
            )
            self._enter(self._at_start, [], rest, delta)

    def _in_text(self, text: str, delta: Delta) -> None:
        text = self._spaces + self._until.push(text)
        shown = text.rstrip() if self._format else text
        delta.text += shown
        self._spaces = text[len(shown) :]
        if not (found := self._until.matched):
            return
        if FINAL in found:
            self._enter(self._in_text, [], f"\n{self._until.rest}", delta)
        else:
            self._enter(self._in_calls, self._call_ends, self._until.rest, delta)
            self._held = found + self._held

    def _in_calls(self, text: str, delta: Delta) -> None:
        assert self._calls
        if not self._until.matched:
            self._held += (text := self._until.push(text))
            delta.calls += self._calls.push(text)
