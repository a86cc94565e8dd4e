"""The body of POST /v1/responses."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.openai.conversation import AUTO, Function, ToolChoice, effort_options
from serve_app.protocols.openai.schema import NamedSchema, ResponseFormat
from serve_app.protocols.wire import Json, Parts, Wire
from serve_app.types import Chat, ModelCard, Request


class Part(Wire):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"file_id": ()}

    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal", "input_image"]
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    def for_chat(self) -> Json:
        if self.type == "input_image":
            return wire.image_part(self.image_url)
        return wire.text_part(self.text or self.refusal)


class InputItem(Wire):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Parts[Part] = Field([])
    call_id: str = "call"
    name: str = ""
    arguments: str = ""
    output: Parts[Part] = Field([])


class FunctionTool(Function):
    type: Literal["function"]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Wire):
    format: TextFormat = TextFormat.model_construct()


class Reasoning(Wire):
    effort: str | None = None


_AS_ITEMS = wire.OrText(lambda text: [{"content": text}])


class ResponsesBody(Wire):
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
    tools: wire.ToolList[FunctionTool] = Field([])
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    metadata: dict[str, str] = Field({}, fail_fast=True)

    def request(self, card: ModelCard) -> Request:
        choice, format = self.tool_choice, self.text.format
        offered = [function.tool() for function in self.tools]
        tools = wire.tool_use(offered, choice.mode, choice.name, self.parallel_tool_calls)
        chat = Chat(self._messages(), tools, effort_options(self.reasoning.effort))
        limits = {"max_tokens": self.max_output_tokens, "top_p": self.top_p}
        constraint = ResponseFormat(type=format.type, json_schema=format).constraint("text.format")
        sampling = wire.sampling(card, temperature=self.temperature, **limits)
        return Request(card.name, chat, sampling, constraint=constraint)

    def _messages(self) -> list[Json]:
        messages = []
        if self.instructions:
            messages.append(wire.message("system", [wire.text_part(self.instructions)]))
        for item in self.input:
            if item.type == "message":
                messages.append(wire.message(item.role, [part.for_chat() for part in item.content]))
            elif item.type == "function_call_output":
                parts = [part.for_chat() for part in item.output]
                messages.append(wire.message("tool", parts, tool_call_id=item.call_id))
            elif item.type == "function_call":  # calls join the assistant's turn
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append(wire.message("assistant", []))
                call = wire.tool_call(item.call_id, item.name, item.arguments)
                messages[-1].setdefault("tool_calls", []).append(call)
        if not messages:
            raise RequestError("'input' has no message.", "input")
        return messages
