"""Splitting an answer's text into reasoning, plain text and tool calls, as it streams."""

from serve_app.errors import GenerationError
from serve_app.markup.syntax import ReasoningFormat
from serve_app.text.answer.arguments import BrokenArgumentsError
from serve_app.text.answer.calls import CallReader
from serve_app.text.answer.scanner import Parser, Scanner
from serve_app.types import CallDelta, Delta, FinishReason, Markup


class _Trimmer:
    """Passes text on without the whitespace that only sets it off from a mark."""

    def __init__(self) -> None:
        self.skips_spaces = False  # until the next other character
        self.held = ""  # whitespace at the end so far

    def push(self, text: str) -> str:
        if self.skips_spaces:
            text = text.lstrip()
            self.skips_spaces = not text
        if not (shown := text.rstrip()):
            self.held += text
            return ""
        before = self.flush()
        self.held = text[len(shown) :]
        return before + shown

    def flush(self) -> str:
        held = self.held
        self.held = ""
        return held


class Reader:
    """The parser of one answer: reasoning first, if any, and then text with calls in it."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._scanner = Scanner(markup.prefill)
        self._calls = CallReader(self._scanner, markup, self._emit_call)
        self._trimmer = _Trimmer()
        self._thought: list[str] | None = None  # labelled, and not known yet to be reasoning
        self._delta = Delta()
        self._parser = self._read()
        self._is_broken = False
        self.is_thinking = False
        self.is_done = False  # the rest of the answer is not wanted

    @property
    def is_holding(self) -> bool:
        """Whether some text that was pushed has yet to come out."""
        return self._scanner.is_holding or bool(self._trimmer.held or self._thought)

    def push(self, text: str) -> Delta:
        self._scanner.unread += text
        next(self._parser, None)
        if self._is_broken and not self._scanner.ended:
            raise self._broken_call()
        delta = self._delta
        self._delta = Delta()
        return delta

    def finish(self, reason: FinishReason) -> Delta:
        """What was held back, and the reason that the client is given."""
        self._scanner.ended = True
        delta = self.push("")
        if self._is_broken and reason != "length":
            raise self._broken_call()
        delta.finish_reason = "tool_calls" if self._calls.names and reason == "stop" else reason
        return delta

    def _read(self) -> Parser[None]:
        if self._markup.reasoning_format:
            yield from self._read_reasoning(self._markup.reasoning_format)
        try:
            yield from self._read_text()
        except BrokenArgumentsError:
            self._is_broken = True
        self.is_done = True

    def _read_reasoning(self, format: ReasoningFormat) -> Parser[None]:
        if not (yield from self._scanner.accept(format.opening)):
            return
        self.is_thinking = self._trimmer.skips_spaces = True
        if (yield from self._scanner.until((format.closing,), self._emit_reasoning)):
            self._scanner.take(len(format.closing))
        self.is_thinking = False
        self._trimmer.flush()
        self._trimmer.skips_spaces = True

    def _read_text(self) -> Parser[None]:
        scanner = self._scanner
        format = self._markup.tool_format
        if format and format.thought_label and (yield from scanner.accept(format.thought_label)):
            self._thought = []
        labels = self._markup.labels
        markers = (*labels, *self._calls.markers)
        turn_end = (format.turn_end,) if format and format.turn_end else ()
        while not self._calls.is_full:
            ends = turn_end if self._calls.names else ()
            marker = yield from scanner.until((*markers, *ends), self._emit_text)
            if marker is None or marker in ends:
                break
            if marker in labels:
                scanner.take(len(marker))
                self._end_thought()
                self._trimmer.skips_spaces = True
            elif not (yield from self._calls.read(marker)):
                self._emit_text(scanner.take(len(marker)))
        if self._thought is not None:  # it led to nothing, so it is all the answer there is
            self._delta.text += "".join(self._thought).strip()
        elif not self._calls.names:
            self._delta.text += self._trimmer.flush()

    def _emit_reasoning(self, text: str) -> None:
        self._delta.reasoning += self._trimmer.push(text)

    def _emit_text(self, text: str) -> None:
        if self._thought is not None:
            self._thought.append(text)
            return
        self._delta.text += self._trimmer.push(text)
        if not self._markup.tool_format:  # no call can follow
            self._delta.text += self._trimmer.flush()

    def _emit_call(self, call: CallDelta) -> None:
        if call.name:
            self._end_thought()
            self._trimmer.flush()
            self._trimmer.skips_spaces = True
        self._delta.add_call(call)

    def _end_thought(self) -> None:
        if self._thought is not None:
            self._delta.reasoning += "".join(self._thought).strip()
            self._thought = None

    def _broken_call(self) -> GenerationError:
        name = self._calls.names[-1]
        return GenerationError(f"The model's call of {name!r} has malformed arguments.")
