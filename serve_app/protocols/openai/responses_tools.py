"""The tools of a Responses request, all of which the model sees as plain functions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from pydantic import Tag
from pydantic_core import from_json

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.openai.conversation import Function, ToolChoice
from serve_app.protocols.wire import Json, SkippedTool, Wire
from serve_app.types import Tool, Tools

CUSTOM_INPUT = "input"  # the one parameter of a custom tool


class FunctionTool(Function):
    """A tool that takes JSON arguments."""

    type: Literal["function"]


class CustomTool(Wire):
    """A tool that takes one text. Its grammar, if it has one, is shown and not enforced."""

    type: Literal["custom"]
    name: wire.ToolName
    description: str = ""
    format: Json | None = None

    def tool(self) -> Tool:
        description = "The tool's whole input."
        if grammar := (self.format or {}).get("definition"):
            description += f" It must follow this grammar:\n{grammar}"
        properties = {CUSTOM_INPUT: {"type": "string", "description": description}}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
        return Tool(self.name, self.description, parameters)


_Function = Annotated[FunctionTool, Tag("<function>")]
_Custom = Annotated[CustomTool, Tag("<custom>")]
_Skipped = Annotated[SkippedTool, Tag("<other>")]
_Member = Annotated[_Function | _Custom | _Skipped, wire.by_type("function", "custom")]


class Namespace(Wire):
    """A named group of tools."""

    type: Literal["namespace"]
    name: wire.ToolName
    description: str = ""
    tools: wire.ToolList[_Member]


AnyTool = Annotated[
    _Function | _Custom | Annotated[Namespace, Tag("<namespace>")] | _Skipped,
    wire.by_type("function", "custom", "namespace"),
]


class ClientName(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


class Toolbox:
    """A request's tools under the flat names that the model sees, and the way back."""

    def __init__(self, tools: Sequence[AnyTool]) -> None:
        self.client_names: dict[str, ClientName] = {}
        self._offered: list[Tool] = []
        self._skipped: dict[str, str] = {}
        for tool in tools:
            if isinstance(tool, Namespace):
                for member in tool.tools:
                    self._add(member, tool)
            else:
                self._add(tool, None)
        if len(self._offered) > wire.MAX_TOOLS:
            raise RequestError(f"'tools' may have {wire.MAX_TOOLS} tools at most.", "tools")

    def tools(self, choice: ToolChoice, parallel: bool) -> Tools | None:
        only = choice.name
        if only not in self.client_names:  # a choice names no namespace
            names = self.client_names.items()
            only = next((flat for flat, known in names if known.name == only), only)
        return wire.tool_use(self._offered, choice.mode, only, parallel, self._skipped)

    def _add(self, tool: _Member, group: Namespace | None) -> None:
        if isinstance(tool, SkippedTool):
            self._skipped[tool.type] = tool.type
            return
        namespace = group.name if group else None
        name = flat_name(namespace, tool.name)
        self._offered.append(replace(tool.tool(), name=name))
        self.client_names[name] = ClientName(tool.name, namespace, isinstance(tool, CustomTool))


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """A custom tool's input, as far as its arguments have come."""
    with suppress(ValueError):
        return str(from_json(arguments, allow_partial="trailing-strings").get(CUSTOM_INPUT, ""))
    return ""
