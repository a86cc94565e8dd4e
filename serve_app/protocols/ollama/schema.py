"""The fields that Ollama's requests share, and how it names models."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from serve_app.protocols import wire
from serve_app.protocols.openai.conversation import effort_options
from serve_app.protocols.openai.schema import TopLogprobs
from serve_app.protocols.wire import Json, Share, Whole, Wire
from serve_app.service import Service
from serve_app.types import Constraint, ModelCard, ModelTask, Prompt, Request, SamplingParams

_LATEST = ":latest"
_OLLAMAS_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}

_TEXT_OR_OTHER = Discriminator(lambda value: "<text>" if isinstance(value, str) else "<other>")
ModelName = Annotated[str, Field(max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Format = Annotated[
    Annotated[Literal["", "json"], Tag("<text>")] | Annotated[Json, Tag("<other>")], _TEXT_OR_OTHER
]
Think = Annotated[
    Annotated[Literal["low", "medium", "high", "max"], Tag("<text>")]
    | Annotated[bool, Tag("<other>")],
    _TEXT_OR_OTHER,
]
Duration = Annotated[  # as Go writes one, such as 1h30m; or seconds
    Annotated[str, Field(pattern=r"^[-+]?(0|([0-9.]+(ns|us|µs|ms|s|m|h))+)$"), Tag("<text>")]
    | Annotated[float, Tag("<other>")],
    _TEXT_OR_OTHER,
]


def served_name(service: Service, name: str) -> str:
    """Ours for the model. `NAME` and `NAME:latest` are one, unless both are served."""
    spellings = (name, name.removesuffix(_LATEST), name + _LATEST)
    return next((spelling for spelling in spellings if spelling in service.cards), name)


def tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else name + _LATEST


def untagged(name: str) -> str:
    return name.removesuffix(_LATEST)


class ModelBody(Wire):
    """A request about one model. Without a name, the first that can answer is meant."""

    model: ModelName = ""
    name: ModelName = ""  # the same, in older clients

    def card(self, service: Service, task: ModelTask | None) -> ModelCard:
        return service.card(served_name(service, self.model or self.name), task)


class Options(Wire):
    """How to draw tokens. Those that say how to load a model, such as `num_ctx`, are ignored."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"mirostat": (0,), "typical_p": (1,)}

    num_predict: Annotated[int, Whole] = -1
    seed: wire.Seed = -1
    temperature: wire.Temperature | None = None
    top_k: wire.TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: wire.RepetitionPenalty | None = None
    repeat_last_n: Annotated[int, Whole] = -1
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    stop: wire.Stops = Field(default=[])

    def sampling(self, card: ModelCard, has_tools: bool, logprobs: int | None) -> SamplingParams:
        if not has_tools:
            card = replace(card, sampling_defaults={**_OLLAMAS_DEFAULTS, **card.sampling_defaults})
        return wire.sampling(
            card,
            prefers_greedy=has_tools,
            max_tokens=self.num_predict if self.num_predict > 0 else None,
            seed=None if self.seed == -1 else self.seed,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repeat_penalty if self.repeat_last_n else 1.0,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            stop=self.stop,
            logprobs=logprobs,
        )


class AnswerBody(ModelBody):
    """The fields that the bodies of chat and generate requests share."""

    stream: bool = True
    options: Options = Options()
    format: Format = ""
    think: Think | None = None
    keep_alive: Duration | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @property
    def unloads(self) -> bool:
        return self.keep_alive is not None and not re.search("[1-9]", str(self.keep_alive))

    @property
    def template_options(self) -> Json:
        if isinstance(self.think, bool):
            return {"enable_thinking": self.think}
        return effort_options(self.think)

    def request(self, card: ModelCard, prompt: Prompt, has_tools: bool = False) -> Request:
        logprobs = self.top_logprobs if self.logprobs else None
        sampling = self.options.sampling(card, has_tools, logprobs)
        schema = {"type": "object"} if self.format == "json" else self.format
        constraint = None if schema == "" else Constraint("json", schema, "format")
        return Request(card.name, prompt, sampling, constraint=constraint)
