"""The request bodies of chat and completions."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from serve_app.types import ModelCard, SamplingParams

Item = TypeVar("Item")


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_image_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_whole)]  # some clients write every number as 16.0
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]

# Parameters that would change the answer, with the values that do not.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "use_beam_search": (False,),
    "audio": (),
}


class Wire(BaseModel):
    """Types are checked strictly, unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class StreamOptions(Wire):
    include_usage: bool = False


class GenerationBody(Wire):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    skip_special_tokens: bool = True

    # Named as in SamplingParams. The defaults of unset ones come from there, or from the model.
    max_tokens: Integer | None = Field(None, ge=0)
    min_tokens: Integer | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: Integer | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    ignore_eos: bool | None = None
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=4096
    )
    stop: Annotated[Items[Annotated[str, Field(max_length=1024)]], BeforeValidator(_listed)] = (
        Field([], max_length=64)
    )
    stop_token_ids: Items[int] = Field([], max_length=1024)

    n: Any = None
    best_of: Any = None
    suffix: Any = None
    tools: Any = None
    functions: Any = None
    response_format: Any = None
    use_beam_search: Any = None
    audio: Any = None

    @field_validator(*_UNSUPPORTED)
    @classmethod
    def _refuse(cls, value: Any, info: ValidationInfo) -> Any:
        if value not in _UNSUPPORTED[info.field_name or ""]:
            raise ValueError("this server does not support it")
        return value

    def sampling(self, card: ModelCard, **fields: Any) -> SamplingParams:
        """The fields given, over the model's defaults; `fields` are the route's own."""
        shared = set(GenerationBody.model_fields) & set(SamplingParams.__dataclass_fields__)
        given = {name: getattr(self, name) for name in shared & self.model_fields_set}
        given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return SamplingParams(**{**card.sampling_defaults, **given, **fields})


def _prompt_kind(value: Any) -> str:
    return "<text>" if isinstance(value, str) else "<tokens>"


def _only_prompt(value: Any) -> Any:
    """LangChain and others send even a single prompt in a list."""
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > 1:
            raise ValueError("this server takes one prompt a request")
        return value[0]
    if not isinstance(value, str | list):
        raise ValueError("it must be a string or a list of token ids")
    return value


class CompletionBody(GenerationBody):
    prompt: Annotated[
        Annotated[str, Tag("<text>")] | Annotated[Items[int], Tag("<tokens>")],
        Discriminator(_prompt_kind),
        BeforeValidator(_only_prompt),
    ]
    echo: bool = False
    logprobs: Integer | None = Field(None, ge=0, le=20)


class ImageUrl(Wire):
    url: str


class Part(Wire):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl, BeforeValidator(_as_image_url)] | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type '{self.type}' needs '{self.type}'")
        return self

    def for_template(self) -> dict[str, Any]:
        if self.type == "image_url" and self.image_url:
            return {"type": "image", "url": self.image_url.url}
        return {"type": "text", "text": self.text}


class Message(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Part], BeforeValidator(_as_parts)]
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        content: Any = [part.for_template() for part in self.content]
        if all(part["type"] == "text" for part in content):
            content = "\n".join(part["text"] for part in content)
        message = {"role": role, "content": content}
        return message | {"name": self.name} if self.name else message


class ChatBody(GenerationBody):
    messages: Items[Message] = Field(min_length=1, max_length=10_000)
    max_completion_tokens: Integer | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=20)
