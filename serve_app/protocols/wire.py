"""What the request schemas of all protocols share."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from serve_app.config import Limits
from serve_app.errors import RequestError, describe_invalid
from serve_app.protocols.limits import AtMost
from serve_app.types import ModelCard, SamplingParams, Tool, Tools

Item = TypeVar("Item")
Schema = TypeVar("Schema", bound=BaseModel)
_DRAW_SETTINGS = {"temperature", "top_p", "top_k", "min_p", "seed"}

Json = dict[str, Any]

MAX_TOOLS = 512


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class OrText:
    """A validator that lets a text stand for what `expand` makes of it."""

    expand: Callable[[str], Any]

    def __call__(self, value: Any) -> Any:
        return self.expand(value) if isinstance(value, str) else value


def by_type(*known: str, default: str | None = None) -> Discriminator:
    """Picks the arm of a union that is tagged `<type>`, or the one tagged `<other>`."""

    def tag(value: Any) -> str:
        stated = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        kind = stated or default
        return f"<{kind}>" if kind in known else "<other>"

    return Discriminator(tag)


Whole = BeforeValidator(_whole)  # some clients write every number as 16.0
Items = Annotated[list[Item], Field(fail_fast=True)]
Parts = Annotated[Items[Item], BeforeValidator(OrText(lambda text: [text_part(text)]))]
Messages = Annotated[Items[Item], Field(min_length=1), BeforeValidator(AtMost("messages"))]
ToolList = Annotated[Items[Item], Field(max_length=MAX_TOOLS)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]

Count = Annotated[int, Field(ge=0), Whole]
Temperature = Annotated[float, Field(ge=0, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31), Whole]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), Whole]
Stops = Annotated[
    Items[Annotated[str, Field(max_length=1024)]],
    BeforeValidator(AtMost("stop_strings")),
    BeforeValidator(OrText(lambda text: [text])),
]


class Wire(BaseModel):
    """A part of a request, as it comes over the wire.

    Types are checked strictly, unknown fields are ignored, and null means unset.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Fields that would change the answer and are not supported, with the values that would not.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise RequestError(f"This server does not support '{name}'.", name)
        return given


class SkippedTool(Wire, extra="allow"):
    """A tool that the model is not told of, since only its API's own servers can run it."""

    type: str


def validate(schema: type[Schema], data: Any, limits: Limits, strict: bool | None = None) -> Schema:
    try:
        return schema.model_validate(data, strict=strict, context=limits)
    except ValidationError as error:
        field, problem = describe_invalid(error)
        raise RequestError(f"Invalid '{field}': {problem}.", field) from None


def sampling(card: ModelCard, prefers_greedy: bool = False, **given: Any) -> SamplingParams:
    """What was given, over the model's defaults.

    With `prefers_greedy` it is greedy, as in transformers, unless either says how to draw.
    """
    stated = {name: value for name, value in given.items() if value is not None}
    settings = {**card.sampling_defaults, **stated}
    if prefers_greedy and not settings.keys() & _DRAW_SETTINGS:
        settings["temperature"] = 0.0
    return SamplingParams(**settings)


def text_part(text: str | None) -> Json:
    return {"type": "text", "text": text or ""}


def left_out(kind: str) -> Json:
    return text_part(f"[A block of type {kind[:100]}, which this model cannot be shown]")


def image_part(url: str) -> Json:
    return {"type": "image", "url": url}


def message(role: str, parts: list[Json], **more: Any) -> Json:
    """A message for `Chat`. Parts that are all text become one text."""
    content: Any = parts
    if all(part["type"] == "text" for part in parts):
        content = "\n".join(part["text"] for part in parts)
    role = {"developer": "system", "function": "tool"}.get(role, role)
    return {
        "role": role,
        "content": content,
        **{key: value for key, value in more.items() if value},
    }


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    """A past call, for `Chat`."""
    if isinstance(arguments, str):
        with suppress(ValueError):  # a model's own broken call may come back
            arguments = from_json(arguments or "{}")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_use(
    offered: list[Tool],
    choice: Any,
    only: str | None,
    parallel: bool,
    skipped: Mapping[str, str] | None = None,
) -> Tools | None:
    """`choice` is auto, none or required. Naming a tool requires it.

    `skipped` has the types of the tools that only their API's own servers can run, by name.
    """
    names = [tool.name for tool in offered]
    if len(set(names)) < len(names):
        raise RequestError("Two of 'tools' have the same name.", "tools")
    if (only and only not in names) or (choice == "required" and not names):
        kinds = [kind for name, kind in (skipped or {}).items() if only in (None, name)]
        if kinds:
            raise unsupported_choice(kinds[0])
        raise RequestError("'tool_choice' asks for a tool that is not in 'tools'.", "tool_choice")
    if not names:
        return None
    return Tools(offered, "required" if only else choice, only, parallel and not only)


def unsupported_choice(kind: str) -> RequestError:
    problem = f"'tool_choice' asks for the type {kind[:100]!r}, which this server does not support."
    return RequestError(problem, "tool_choice")
