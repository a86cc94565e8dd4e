"""The messages and tools of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, Tag, model_validator

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.wire import Items, Json, SkippedTool, ToolList, ToolName, Wire
from serve_app.types import Chat, Tool, Tools


class ImageUrl(Wire):
    """Where an image is."""

    url: str


class Part(Wire):
    """A part of a message's content."""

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


def _part_or_note(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    is_unknown = isinstance(kind, str) and kind not in ("text", "image_url")
    return wire.left_out(str(kind)) if is_unknown else part


class FunctionCall(Wire):
    """A past call's name and arguments."""

    name: str
    arguments: str | Json = ""


class ToolCall(Wire):
    """A past call."""

    id: str = "call"
    function: FunctionCall


class Message(Wire):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: wire.Parts[Part] = Field([])
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # the same by its other name; some clients put an object here
    tool_calls: Items[ToolCall] = Field([])
    function_call: FunctionCall | None = None
    tool_call_id: str = "call"

    @model_validator(mode="before")
    @classmethod
    def _note_unknown_parts(cls, data: Any) -> Any:
        """A result stays in the client's history, so a refusal would fail every later turn."""
        is_result = isinstance(data, dict) and data.get("role") in ("tool", "function")
        if is_result and isinstance(data.get("content"), list):
            return data | {"content": [*map(_part_or_note, data["content"])]}
        return data

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it needs 'content'")
        return self

    def for_chat(self) -> Json:
        calls = [ToolCall(function=self.function_call)] if self.function_call else self.tool_calls
        reasoning = self.reasoning if isinstance(self.reasoning, str) else None
        return wire.message(
            self.role,
            [part.for_chat() for part in self.content],
            name=self.name,
            reasoning_content=self.reasoning_content or reasoning,
            tool_calls=[wire.tool_call(c.id, c.function.name, c.function.arguments) for c in calls],
            tool_call_id=self.tool_call_id if self.role in ("tool", "function") else None,
        )


class Function(Wire):
    """A function that the model may call."""

    name: ToolName
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Wire):
    """A function, as an entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function


_AnyTool = Annotated[
    Annotated[FunctionTool, Tag("<function>")] | Annotated[SkippedTool, Tag("<other>")],
    wire.by_type("function", default="function"),
]


def _named_choice(value: Any) -> Any:
    """A mode, or {name} from any of the ways to name a function."""
    if isinstance(value, dict):
        kind = value.get("type") or "function"
        if kind != "function" and "name" not in value:
            raise wire.unsupported_choice(str(kind))
        function = value.get("function", value)
        return {"name": function.get("name") or 0 if isinstance(function, dict) else 0}
    return {"mode": value}


_Mode = Literal["auto", "none", "required"]


class _ToolChoice(Wire):
    """Whether a tool must be called, or which."""

    mode: _Mode = "auto"
    name: str | None = None


ToolChoice = Annotated[
    _ToolChoice, BeforeValidator(_named_choice, json_schema_input_type=_Mode | Json)
]
AUTO = _ToolChoice()


class Conversation(Wire):
    """The fields of a chat request that make its prompt."""

    messages: wire.Messages[Message]
    tools: ToolList[_AnyTool] = Field([])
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
        return Chat(
            [message.for_chat() for message in self.messages],
            self._tools(),
            effort_options(self.reasoning_effort) | self.chat_template_kwargs,
            self.continue_final_message,
            self.add_generation_prompt,
        )

    def _tools(self) -> Tools | None:
        if self.uses_functions:
            offered = [function.tool() for function in self.functions]
            return wire.tool_use(offered, self.function_call.mode, self.function_call.name, False)
        offered = [tool.function.tool() for tool in self.tools if isinstance(tool, FunctionTool)]
        skipped = {tool.type: tool.type for tool in self.tools if isinstance(tool, SkippedTool)}
        choice = self.tool_choice
        return wire.tool_use(offered, choice.mode, choice.name, self.parallel_tool_calls, skipped)


def effort_options(effort: str | None) -> Json:
    """A reasoning effort, under both names that templates know it by."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
