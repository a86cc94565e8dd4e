"""The bodies of POST /v1/messages and /v1/messages/count_tokens."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from serve_app.protocols import wire
from serve_app.protocols.anthropic.content import AnyTool, ClientTool, Message, TextBlock
from serve_app.protocols.wire import Json, Parts, SkippedTool, Wire
from serve_app.types import Chat, Constraint, ModelCard, Request, Tools

# Claude Code opens its system prompt with a line for billing. It changes with every request, and
# would keep all that follows it out of the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class ToolChoice(Wire):
    """Whether a tool must be called, or which."""

    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = "?"
    disable_parallel_tool_use: bool = False


class Thinking(Wire):
    """Whether the model may think aloud."""

    type: str


class OutputFormat(Wire):
    """A JSON schema for the answer."""

    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Wire):
    """Settings for the answer, of which only its format is used."""

    format: OutputFormat | None = None


class CountBody(Wire):
    """The fields of a request that make its prompt."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"mcp_servers": ([],), "container": ()}

    model: str | None = None
    messages: wire.Messages[Message]
    system: Parts[TextBlock] = Field([])
    tools: wire.ToolList[AnyTool] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None

    def chat(self) -> Chat:
        messages = [turn for message in self.messages for turn in message.for_chat()]
        system = [_BILLING_LINE.sub("", block.text) for block in self.system]
        if any(system):
            messages.insert(0, wire.message("system", [*map(wire.text_part, filter(None, system))]))
        last = messages[-1]
        return Chat(
            messages,
            self._tools(),
            {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {},
            continue_final=last["role"] == "assistant" and bool(last["content"]),
        )

    def _tools(self) -> Tools | None:
        added = {
            tool.name: tool.tool() for message in self.messages for tool in message.added_tools()
        }
        listed = [tool.tool() for tool in self.tools if isinstance(tool, ClientTool)]
        offered = [*(tool for tool in listed if tool.name not in added), *added.values()]
        skipped = {
            str(getattr(tool, "name", tool.type)): tool.type
            for tool in self.tools
            if isinstance(tool, SkippedTool)
        }
        choice = self.tool_choice
        mode = choice.type if choice.type in ("auto", "none") else "required"
        only = choice.name if choice.type == "tool" else None
        return wire.tool_use(offered, mode, only, not choice.disable_parallel_tool_use, skipped)


class MessagesBody(CountBody):
    """The body of a request for a message."""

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
        chat = self.chat()
        sampling = wire.sampling(card, chat.may_call_tools, stop=self.stop_sequences, **given)
        return Request(card.name, chat, sampling, constraint=constraint)
