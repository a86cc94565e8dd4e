"""The messages and tools of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.wire import Items, Json, ToolList, ToolName, Wire
from serve_app.types import Chat, Tool


class ImageUrl(Wire):
    url: str


class Part(Wire):
    type: Literal["text", "image_url", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: (
        Annotated[ImageUrl, BeforeValidator(wire.OrText(lambda url: {"url": url}))] | None
    ) = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type '{self.type}' needs '{self.type}'")
        return self

    def for_chat(self) -> Json:
        if self.type == "image_url" and self.image_url:
            return wire.image_part(self.image_url.url)
        return wire.text_part(getattr(self, self.type))


class FunctionCall(Wire):
    name: str
    arguments: str | Json = ""


class ToolCall(Wire):
    id: str = "call"
    function: FunctionCall


class Message(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: wire.Parts[Part] = Field([])
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field([])
    function_call: FunctionCall | None = None
    tool_call_id: str = "call"

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it needs 'content'")
        return self

    def for_chat(self) -> Json:
        calls = [ToolCall(function=self.function_call)] if self.function_call else self.tool_calls
        return wire.message(
            self.role,
            [part.for_chat() for part in self.content],
            name=self.name,
            reasoning_content=self.reasoning_content,
            tool_calls=[wire.tool_call(c.id, c.function.name, c.function.arguments) for c in calls],
            tool_call_id=self.tool_call_id if self.role in ("tool", "function") else None,
        )


class Function(Wire):
    name: ToolName
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Wire):
    type: Literal["function"] = "function"
    function: Function


def _named_choice(value: Any) -> Any:
    """A mode, or {name} from any of the ways to name a function."""
    if isinstance(value, dict):
        function = value.get("function", value)
        return {"name": function.get("name") or 0 if isinstance(function, dict) else 0}
    return {"mode": value}


_Mode = Literal["auto", "none", "required"]


class _ToolChoice(Wire):
    mode: _Mode = "auto"
    name: str | None = None


ToolChoice = Annotated[
    _ToolChoice, BeforeValidator(_named_choice, json_schema_input_type=_Mode | Json)
]
AUTO = _ToolChoice()


class Conversation(Wire):
    messages: wire.Messages[Message]
    tools: ToolList[FunctionTool] = Field([])
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True
    functions: ToolList[Function] = Field([])
    function_call: ToolChoice = AUTO
    chat_template_kwargs: Json = Field({})
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def uses_functions(self) -> bool:
        """The older spelling, which has one call an answer."""
        return bool(self.functions) and not self.tools

    def chat(self) -> Chat:
        if self.continue_final_message and self.messages[-1].role != "assistant":
            field = "continue_final_message"
            raise RequestError(f"'{field}' needs the last message to be the assistant's.", field)
        old = self.uses_functions
        offered = self.functions if old else [tool.function for tool in self.tools]
        choice = self.function_call if old else self.tool_choice
        parallel = self.parallel_tool_calls and not old
        return Chat(
            [message.for_chat() for message in self.messages],
            wire.tool_use(
                [function.tool() for function in offered], choice.mode, choice.name, parallel
            ),
            effort_options(self.reasoning_effort) | self.chat_template_kwargs,
            self.continue_final_message,
            self.add_generation_prompt,
        )


def effort_options(effort: str | None) -> Json:
    """A reasoning effort, under both names that templates know it by."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
