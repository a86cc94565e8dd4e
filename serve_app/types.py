"""The vocabulary that protocols, the service and the engine share.

A protocol gives the service a `Request` and gets `Delta`s. The service gives a replica a `Job`
and gets `Progress`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from serve_app.errors import RequestError

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True)
class ModelCard:
    name: str
    base: str  # the model that serves it: itself, unless it is an adapter
    max_context: int
    vocabulary: int  # how many token ids the model takes
    end_tokens: frozenset[int]
    sampling_defaults: Mapping[str, Any]  # `SamplingParams` fields from generation_config.json
    encoder_decoder: bool = False  # then prompt and answer each have a context of their own
    adapters: Sequence[str] = ()


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = None  # None is the rest of the context
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 or less is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # score each token, and list this many of the likeliest
    score_prompt: bool = False  # score the prompt's tokens too


@dataclass(frozen=True)
class Chat:
    """A message's content is text, or parts: {type: text, text} and {type: image, url}."""

    messages: Sequence[Mapping[str, Any]]


Prompt: TypeAlias = str | list[int] | Chat


@dataclass(frozen=True)
class Encoded:
    tokens: Sequence[int]
    media: Mapping[str, Any] = field(default_factory=dict)  # the processor's arrays for images
    stop: Sequence[str] = ()  # where a turn ends, if the model has no token for that


@dataclass(frozen=True)
class Request:
    model: str
    prompt: Prompt
    sampling: SamplingParams
    echo: bool = False  # start the answer with the prompt
    skip_special_tokens: bool = True


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class ScoredToken:
    piece: bytes
    offset: int  # of its first character in the answer's text
    logprob: float | None  # None for a prompt's first token
    likeliest: Sequence[tuple[bytes, float]]


@dataclass
class Delta:
    """New text. The last delta of an answer has `finish_reason` and `usage`."""

    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)  # when `logprobs` is set
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


@dataclass(frozen=True)
class Job:
    """All that any replica needs to start a generation, or to continue one.

    The seed is set, and the model's end tokens are among `stop_token_ids`.
    """

    prompt: Sequence[int]
    sampling: SamplingParams
    generated: Sequence[int] = ()
    adapter: str | None = None
    media: Mapping[str, Any] = field(default_factory=dict)
    encoder_decoder: bool = False  # the answer does not continue the prompt
    grammar: str | None = None  # in a form that llguidance takes


@dataclass(frozen=True)
class Score:
    """Log-probabilities from the raw logits, before penalties and temperature."""

    logprob: float
    likeliest: Sequence[tuple[int, float]]


@dataclass
class Progress:
    """What a job produced since its last report. An empty one is a heartbeat."""

    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)  # one a token, when `logprobs` is set
    prompt_scores: list[Score] = field(default_factory=list)  # from the prompt's second token on
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: RequestError | None = None

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None
