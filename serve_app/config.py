"""The `args` block of a Serve config. docs/configuration.md describes every key."""

import difflib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    StringConstraints,
    ValidationError,
    model_validator,
)

from serve_app.errors import SetupError, describe_invalid
from serve_app.markup.tool_formats import TOOL_FORMATS
from serve_app.types import ModelTask

KEYS_VARIABLE = "TOKENRAY_API_KEYS"
MAX_JSON_DEPTH = 200  # the parser's own limit


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _auto_is_unset(value: Any) -> Any:
    return None if _word(value) == "auto" else value


def _without_slash(origin: str) -> str:
    return origin.rstrip("/")


def _known_format(name: str) -> str:
    if name not in TOOL_FORMATS:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(TOOL_FORMATS)}")
    return name


AnyCase = BeforeValidator(_word)
Auto = BeforeValidator(_auto_is_unset)
FormatName = Annotated[str, AnyCase, AfterValidator(_known_format)]
Origin = Annotated[str, AnyCase, AfterValidator(_without_slash)]
PoolingMode = Literal["mean", "cls", "last", "max"]
Verbatim = Annotated[str, StringConstraints(strip_whitespace=False)]  # as in "query: "


def unknown_key(key: object, known: list[str]) -> ValueError:
    nearest = difflib.get_close_matches(str(key).lower(), known, n=1)
    hint = f"did you mean '{nearest[0]}'?" if nearest else f"the keys are {', '.join(known)}"
    return ValueError(f"unknown key {key!r}; {hint}")


class Section(BaseModel):
    """A mapping in the config. An unknown key is an error, and a blank value is the default."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, str_strip_whitespace=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise unknown_key(key, list(cls.model_fields))
        return {key: value for key, value in data.items() if value is not None}


class ModelConfig(Section):
    """One entry of `models`."""

    source: str = Field(min_length=1)
    name: str = Field(default_factory=lambda data: data.get("source", ""), min_length=1)
    revision: str | None = None
    task: Annotated[Annotated[ModelTask, AnyCase] | None, Auto] = None
    tokenizer: str | None = None
    chat_template: str | None = None
    tool_format: Annotated[FormatName | None, Auto] = None
    trust_remote_code: bool = False
    runner: Annotated[str | None, Auto] = None
    adapters: dict[str, str] = {}
    image_hosts: list[Annotated[str, AnyCase]] = []
    dtype: Annotated[Literal["auto", "float32", "float16", "bfloat16"], AnyCase] = "auto"
    quantize: Annotated[Literal["none", "int8", "int4", "fp8"], AnyCase] = "none"
    bfloat16_products: bool = False
    gpu: Annotated[NonNegativeFloat | None, Auto] = None
    gpu_split: Annotated[Annotated[list[PositiveFloat], Field(min_length=2)] | None, Auto] = None
    tensor_parallel: bool = False
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], AnyCase] = "auto"
    cpus: Annotated[NonNegativeFloat | None, Auto] = None
    threads: Annotated[PositiveInt | None, Auto] = None
    max_context: Annotated[Annotated[int, Field(ge=2)] | None, Auto] = None
    kv_cache_gb: Annotated[PositiveFloat | None, Auto] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], AnyCase] = "auto"
    allow_slow_attention: bool = False
    max_batch: PositiveInt = 32
    max_queue: int = Field(default=256, ge=0)
    speculate: bool = True
    draft: str | None = None
    pooling: Annotated[Annotated[PoolingMode, AnyCase] | None, Auto] = None
    normalize: Annotated[bool | None, Auto] = None
    dense_layers: Annotated[bool | None, Auto] = None
    prompts: dict[str, Verbatim] = {}
    default_prompt: str | None = None
    truncate: bool = False
    autoscaling: dict[str, Any] = {}
    _has_automatic_mps: bool = PrivateAttr(default=False)

    @model_validator(mode="before")
    @classmethod
    def _leave_out_automatic_batch(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and _word(data.get("max_batch")) == "auto":
            return {key: value for key, value in data.items() if key != "max_batch"}
        return data

    @model_validator(mode="after")
    def _check_resources(self) -> Self:
        for key, amount in (("gpu", self.gpu), ("cpus", self.cpus)):
            if amount and amount > 1 and not amount.is_integer():
                raise ValueError(f"{key} is {amount}, but above 1 it must be a whole number")
        if self.gpu_split and self.gpu != len(self.gpu_split):
            count = len(self.gpu_split)
            raise ValueError(f"gpu_split has {count} budgets, so it needs 'gpu: {count}'")
        if self.tensor_parallel and (self.gpu or 0) < 2:
            raise ValueError("tensor_parallel needs 'gpu: 2' or more")
        if self.tensor_parallel and self.gpu_split:
            raise ValueError("tensor_parallel gives each GPU an equal part; leave 'gpu_split' out")
        if self.gpu and self.device == "mps":
            raise ValueError("'device: mps' reserves no GPU from Ray; leave 'gpu' out")
        if self.gpu == 0 and self.device == "cuda":
            raise ValueError("'device: cuda' needs a 'gpu' share above 0")
        return self

    @property
    def names(self) -> list[str]:
        """All that clients may ask for: the model, and its adapters."""
        return [self.name, *self.adapters]

    @property
    def gpu_share(self) -> float:
        """What a replica reserves from Ray."""
        if self.tensor_parallel and self.device == "cpu":
            return 0.0
        return float(self.device == "cuda") if self.gpu is None else self.gpu

    @property
    def compute_device(self) -> str:
        return ("cuda" if self.gpu_share else "cpu") if self.device == "auto" else self.device

    @property
    def states_max_batch(self) -> bool:
        """Else a GPU's memory decides it."""
        return "max_batch" in self.model_fields_set

    @property
    def has_automatic_mps(self) -> bool:
        """Then its weights may yet turn out to be better off on the CPU."""
        return self._has_automatic_mps

    def with_automatic_mps(self) -> Self:
        model = self.model_copy(update={"device": "mps"})
        model._has_automatic_mps = True
        return model


class Limits(Section):
    """Sizes and times beyond which a request is refused or given up."""

    body_bytes: PositiveInt = 16 << 20
    frame_characters: PositiveInt = 2 << 20
    json_depth: int = Field(default=MAX_JSON_DEPTH, ge=8, le=MAX_JSON_DEPTH)
    messages: PositiveInt = 10_000
    prompts: PositiveInt = 2048
    inputs: PositiveInt = 8192
    n: PositiveInt = 128
    stop_strings: NonNegativeInt = 64
    images: NonNegativeInt = 16
    image_pixels: int = Field(default=40_000_000, gt=0, le=170_000_000)  # Pillow takes no more
    queue_s: PositiveFloat = 600
    stall_s: float = Field(default=15, ge=2)
    step_s: PositiveFloat = 300
    slow_reader_s: PositiveFloat = 60
    drain_s: NonNegativeFloat = 600


class Config(Section):
    """The whole `args` block."""

    models: list[ModelConfig] = Field(min_length=1)
    runners: dict[str, str] = {}
    api_keys_file: str | None = Field(default=None, min_length=1)
    allowed_origins: list[Origin] = []
    echo_plain_prompts: bool = False
    limits: Limits = Limits()
    model_folders: list[Annotated[str, Field(min_length=1)]] = []
    model_buckets: list[Annotated[str, Field(pattern=r"^(s3|gs)://[^/]+")]] = []
    memory_gb: Annotated[PositiveFloat | None, Auto] = None
    state_file: str | None = Field(default=None, min_length=1)
    config_file: str | None = Field(default=None, min_length=1)
    model_flags: dict[str, Any] = {}
    # This travels with the config, so that an ingress on a node without the variable stays shut.
    _saw_keys: bool = PrivateAttr(default_factory=lambda: KEYS_VARIABLE in os.environ)

    @property
    def needs_keys(self) -> bool:
        return bool(self.api_keys_file) or self._saw_keys or KEYS_VARIABLE in os.environ

    @model_validator(mode="before")
    @classmethod
    def _check_key_file(cls, data: Any) -> Any:
        """Elsewhere a blank value means the default, which here would be an open server."""
        if isinstance(data, Mapping) and data.get("api_keys_file", "") is None:
            raise ValueError("api_keys_file is blank; name a file, or leave the key out")
        return data

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if problem := name_clash(self.models):
            raise ValueError(problem)
        return self


def name_clash(models: Iterable[ModelConfig]) -> str | None:
    for name, count in Counter(name for model in models for name in model.names).items():
        if count > 1:
            return f"{count} models are named {name!r}; give each its own 'name'"
    return None


def parse_entry(entry: Mapping[str, Any]) -> ModelConfig:
    """One entry of `models`."""
    try:
        return ModelConfig.model_validate(entry)
    except ValidationError as error:
        raise SetupError(": ".join(filter(None, describe_invalid(error)))) from None


def parse_config(args: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(args)
    except ValidationError as error:
        place, problem = describe_invalid(error)
        raise SetupError(f"{'.'.join(filter(None, ['args', place]))}: {problem}") from None
