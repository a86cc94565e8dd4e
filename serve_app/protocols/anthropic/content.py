"""The messages, content blocks and tools of a request."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.wire import Json, Parts, SkippedTool, Wire
from serve_app.types import Tool

_NOT_CONTENT = ("tool_use", "tool_result", "thinking", "redacted_thinking")


class ClientTool(Wire):
    """A tool that the client runs."""

    type: Literal["custom"] = "custom"
    name: wire.ToolName
    description: str = ""
    input_schema: Json
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


AnyTool = Annotated[
    Annotated[ClientTool, Tag("<custom>")] | Annotated[SkippedTool, Tag("<other>")],
    wire.by_type("custom", default="custom"),
]


class ToolChange(Wire):
    """A tool that is added or removed in mid-conversation: its name, or all of it."""

    name: str = ""
    definition: AnyTool | None = None


class Source(Wire):
    """Where an image or a document is."""

    type: str = "base64"
    data: str = ""
    url: str = ""


class TextBlock(Wire):
    """A block of the system prompt."""

    type: Literal["text"]
    text: str = ""


class ContentBlock(Wire):
    """A block that the model reads, in a message or in a tool's result."""

    type: str
    text: str = ""
    source: Source | str = Source()  # a search result's is its address
    tool_name: str = ""
    tool: ToolChange = ToolChange()

    def for_chat(self) -> Json | None:
        """None if no model can be shown it."""
        source = self.source if isinstance(self.source, Source) else Source()
        tool = self.tool_name or getattr(self.tool.definition, "name", self.tool.name)
        match self.type, source.type:
            case "text", _:
                return wire.text_part(self.text)
            case "image", "url":
                return wire.image_part(source.url)
            case "image", "base64":
                return wire.image_part(f"data:;base64,{source.data}")
            case "document", "text":
                return wire.text_part(source.data)
            case (("tool_reference" | "tool_addition"), _):
                return wire.text_part(f"[The tool {tool} is available]")
            case "tool_removal", _:
                return wire.text_part(f"[The tool {tool} is no longer available]")
        return None


class MessageBlock(ContentBlock):
    """Any block of a message."""

    thinking: str = ""
    id: str = "call"
    name: str = ""
    input: Json = Field({})
    tool_use_id: str = "call"
    is_error: bool = False
    content: Parts[ContentBlock] = Field([])

    def as_result(self) -> Json:
        parts = [block.for_chat() or wire.left_out(block.type) for block in self.content]
        if self.is_error:
            parts.insert(0, wire.text_part("Error:"))
        return wire.message("tool", parts, tool_call_id=self.tool_use_id)


def _server_result_as_note(block: Any) -> Any:
    """A history that began on Anthropic's servers has their tools' results, in many shapes."""
    kind = block.get("type") if isinstance(block, dict) else None
    is_servers = isinstance(kind, str) and kind.endswith("_tool_result")
    return wire.left_out(str(kind)) if is_servers else block


class Message(Wire):
    """One message of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: Parts[Annotated[MessageBlock, BeforeValidator(_server_result_as_note)]]

    def for_chat(self) -> Iterator[Json]:
        """Tool results come inside a user's message here, and are messages of their own there."""
        results = self._blocks("tool_result")
        yield from (result.as_result() for result in results)
        parts = [self._part(block) for block in self.content if block.type not in _NOT_CONTENT]
        if parts or not results:
            calls = [wire.tool_call(b.id, b.name, b.input) for b in self._blocks("tool_use")]
            reasoning = "".join(block.thinking for block in self._blocks("thinking"))
            yield wire.message(self.role, parts, tool_calls=calls, reasoning_content=reasoning)

    def added_tools(self) -> list[ClientTool]:
        definitions = (block.tool.definition for block in self._blocks("tool_addition"))
        return [tool for tool in definitions if isinstance(tool, ClientTool)]

    def _blocks(self, kind: str) -> list[MessageBlock]:
        return [block for block in self.content if block.type == kind]

    def _part(self, block: MessageBlock) -> Json:
        """Only what the user has attached is refused, since only that can be taken back."""
        if part := block.for_chat():
            return part
        if self.role == "user" and not self._blocks("tool_result"):
            problem = f"'messages' has a {block.type[:100]!r} block that this server cannot read."
            raise RequestError(problem, "messages")
        return wire.left_out(block.type)
