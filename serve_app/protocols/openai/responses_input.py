"""The input items of a Responses request, as the messages of a chat."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.openai.responses_tools import CUSTOM_INPUT, flat_name
from serve_app.protocols.wire import Json, Parts, Wire

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_KNOWN_ITEMS = ("message", "reasoning", *_CALLS, *_RESULTS)


class Part(Wire):
    """A part of an item's content."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"file_id": ()}

    type: Literal[
        "text",
        "input_text",
        "output_text",
        "reasoning_text",
        "summary_text",
        "refusal",
        "input_image",
    ]
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    def for_chat(self) -> Json:
        if self.type == "input_image":
            return wire.image_part(self.image_url)
        return wire.text_part(self.text or self.refusal)


class ResultPart(Wire):
    """A part of a tool's result. One that the model cannot take becomes a note."""

    type: str
    text: str | None = None
    image_url: str | None = None

    def for_chat(self) -> Json:
        if self.image_url:
            return wire.image_part(self.image_url)
        return wire.left_out(self.type) if self.text is None else wire.text_part(self.text)


class ChatItem(Wire):
    """A message, reasoning, a call or a call's result."""

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "custom_tool_call",
        "function_call_output",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Parts[Part] = Field([])
    summary: Parts[Part] = Field([])
    call_id: str = "call"
    namespace: str | None = None
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: Parts[ResultPart] = Field([])

    def call(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_INPUT: self.input}
        return wire.tool_call(self.call_id, flat_name(self.namespace, self.name), arguments)


class SkippedItem(Wire):
    """A call of a tool that the model is not told of, or its result."""

    type: str

    @field_validator("type")
    @classmethod
    def _check_type(cls, kind: str) -> str:
        if not kind.endswith(("_call", "_output")):
            raise ValueError(f"this server does not support items of type {kind[:100]!r}")
        return kind


def _item_tag(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else None
    return "<chat>" if kind in (None, *_KNOWN_ITEMS) else "<other>"


InputItem = Annotated[
    Annotated[ChatItem, Tag("<chat>")] | Annotated[SkippedItem, Tag("<other>")],
    Discriminator(_item_tag),
]


def as_messages(instructions: str | None, items: Sequence[InputItem]) -> list[Json]:
    """Reasoning, text and calls are items of their own here, and one message there."""
    messages = [wire.message("system", [wire.text_part(instructions)])] if instructions else []
    reasoning: list[str] = []
    for item in items:
        if isinstance(item, SkippedItem):
            continue
        if item.type == "reasoning":
            reasoning += [part.text for part in item.content or item.summary]
            continue
        _add(item, messages)
        if any(reasoning) and messages[-1]["role"] == "assistant":
            earlier = messages[-1].get("reasoning_content")
            messages[-1]["reasoning_content"] = "\n".join(filter(None, [earlier, *reasoning]))
        reasoning = []
    if not messages:
        raise RequestError("'input' has no message.", "input")
    return messages


def _add(item: ChatItem, messages: list[Json]) -> None:
    if item.type in _RESULTS:
        parts = [part.for_chat() for part in item.output]
        messages.append(wire.message("tool", parts, tool_call_id=item.call_id))
    elif item.type in _CALLS:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append(wire.message("assistant", []))
        messages[-1].setdefault("tool_calls", []).append(item.call())
    else:
        messages.append(wire.message(item.role, [part.for_chat() for part in item.content]))
