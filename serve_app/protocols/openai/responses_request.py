"""The body of POST /v1/responses."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from serve_app.protocols import wire
from serve_app.protocols.openai.conversation import AUTO, ToolChoice, effort_options
from serve_app.protocols.openai.responses_input import InputItem, as_messages
from serve_app.protocols.openai.responses_tools import AnyTool, Toolbox
from serve_app.protocols.openai.schema import NamedSchema, ResponseFormat
from serve_app.protocols.wire import Wire
from serve_app.types import Chat, ModelCard, Request


class TextFormat(NamedSchema):
    """The form that the answer's text must have."""

    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Wire):
    """Settings for the answer's text, of which only its format is used."""

    format: TextFormat = TextFormat.model_construct()


class Reasoning(Wire):
    """How hard the model should think."""

    effort: str | None = None


_AS_ITEMS = wire.OrText(lambda text: [{"content": text}])


class ResponsesBody(Wire):
    """The body of a request for a response."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }

    model: str | None = None
    input: Annotated[wire.Messages[InputItem], BeforeValidator(_AS_ITEMS)]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: wire.Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: wire.Share | None = None
    tools: wire.ToolList[AnyTool] = Field([])
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    metadata: dict[str, str] = Field({}, fail_fast=True)

    def request(self, card: ModelCard, toolbox: Toolbox) -> Request:
        messages = as_messages(self.instructions, self.input)
        tools = toolbox.tools(self.tool_choice, self.parallel_tool_calls)
        chat = Chat(messages, tools, effort_options(self.reasoning.effort))
        format = self.text.format
        limits = {"max_tokens": self.max_output_tokens, "top_p": self.top_p}
        constraint = ResponseFormat(type=format.type, json_schema=format).constraint("text.format")
        sampling = wire.sampling(card, chat.may_call_tools, temperature=self.temperature, **limits)
        return Request(card.name, chat, sampling, constraint=constraint)
