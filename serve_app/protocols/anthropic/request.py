"""The bodies of POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from serve_app.protocols import wire
from serve_app.protocols.wire import Json, Parts, Wire
from serve_app.types import Chat, Constraint, ModelCard, Request, Tool


class ImageSource(Wire):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class Content(Wire):
    type: Literal["text", "image"]
    text: str = ""
    source: ImageSource = ImageSource(type="base64")

    def for_chat(self) -> Json:
        if self.type == "text":
            return wire.text_part(self.text)
        source = self.source
        return wire.image_part(
            source.url if source.type == "url" else f"data:;base64,{source.data}"
        )


class ContentBlock(Content):
    type: Literal["text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"]  # type: ignore[assignment]
    thinking: str = ""
    id: str = "call"
    name: str = ""
    input: Json = Field({})
    tool_use_id: str = "call"
    content: Parts[Content] = Field([])


class Message(Wire):
    role: Literal["user", "assistant", "system"]
    content: Parts[ContentBlock]

    def for_chat(self) -> Iterator[Json]:
        """Tool results come inside a user's message here, and are messages of their own there."""

        def blocks(*kinds: str) -> list[ContentBlock]:
            return [block for block in self.content if block.type in kinds]

        for result in blocks("tool_result"):
            parts = [content.for_chat() for content in result.content]
            yield wire.message("tool", parts, tool_call_id=result.tool_use_id)
        if blocks("text", "image") or not blocks("tool_result"):
            yield wire.message(
                self.role,
                [block.for_chat() for block in blocks("text", "image")],
                tool_calls=[wire.tool_call(b.id, b.name, b.input) for b in blocks("tool_use")],
                reasoning_content="".join(block.thinking for block in blocks("thinking")),
            )


class CustomTool(Wire):
    type: Literal["custom"] = "custom"
    name: wire.ToolName
    description: str = ""
    input_schema: Json
    strict: bool = False


class ToolChoice(Wire):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = "?"
    disable_parallel_tool_use: bool = False


class Thinking(Wire):
    type: str


class OutputFormat(Wire):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Wire):
    format: OutputFormat | None = None


class CountBody(Wire):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"mcp_servers": ([],), "container": ()}

    model: str | None = None
    messages: wire.Messages[Message]
    system: Parts[Content] = Field([])
    tools: wire.ToolList[CustomTool] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None

    def chat(self) -> Chat:
        messages = [turn for message in self.messages for turn in message.for_chat()]
        if any(part.text for part in self.system):
            messages.insert(0, wire.message("system", [part.for_chat() for part in self.system]))
        offered = [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        choice = self.tool_choice
        mode = choice.type if choice.type in ("auto", "none") else "required"
        only = choice.name if choice.type == "tool" else None
        last = messages[-1]
        return Chat(
            messages,
            wire.tool_use(offered, mode, only, not choice.disable_parallel_tool_use),
            {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {},
            continue_final=last["role"] == "assistant" and bool(last["content"]),
        )


class MessagesBody(CountBody):
    max_tokens: wire.Count
    stream: bool = False
    temperature: wire.Share | None = None
    top_p: wire.Share | None = None
    top_k: wire.TopK | None = None
    stop_sequences: wire.Stops = Field([])
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def request(self, card: ModelCard) -> Request:
        given = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        format = self.output_config.format or self.output_format
        constraint = (
            Constraint("json", format.json_schema, "output_config.format") if format else None
        )
        sampling = wire.sampling(card, stop=self.stop_sequences, **given)
        return Request(card.name, self.chat(), sampling, constraint=constraint)
