"""The vocabulary that protocols, the service and the engine share.

A protocol gives the service a `Request` and gets `Delta`s. The service gives a replica a `Job`
and gets `Progress`.
"""

import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from serve_app.errors import RequestError
from serve_app.markup.syntax import ReasoningFormat, ToolFormat

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]
ModelTask: TypeAlias = Literal["generate", "embed", "rerank"]
# A job's: continue a prompt; only compute it; or pool each input, into a vector or a rank's score.
Task: TypeAlias = Literal["generate", "score", "embed"]


@dataclass(frozen=True)
class ModelCard:
    """What the ingress knows of a model, or of one of its adapters."""

    name: str
    base: str  # the model that serves it: itself, unless it is an adapter
    max_context: int
    vocabulary: int  # how many token ids the model takes
    end_tokens: frozenset[int]
    sampling_defaults: Mapping[str, Any]  # `SamplingParams` fields from generation_config.json
    encoder_decoder: bool = False  # then prompt and answer each have a context of their own
    adapters: Sequence[str] = ()
    task: ModelTask = "generate"
    dimensions: int = 0  # of an embedder's vectors
    normalizes: bool = False  # then they have a length of 1

    @property
    def adapter(self) -> str | None:
        return self.name if self.name != self.base else None


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are drawn, and when an answer ends."""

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
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool = False


@dataclass(frozen=True)
class Tools:
    """The tools of a chat, and whether the model has to call one."""

    offered: Sequence[Tool]
    choice: Literal["auto", "none", "required"] = "auto"
    only: str | None = None  # with "required": the one to call
    parallel: bool = True


@dataclass(frozen=True)
class Chat:
    """Messages as transformers' templates take them.

    A content is text, or parts: {type: text, text} and {type: image, url}. An assistant's
    `tool_calls` are {id, type, function: {name, arguments}}, with the arguments parsed.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Tools | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    continue_final: bool = False  # go on with the last message, which is the assistant's
    add_generation_prompt: bool = True

    @property
    def may_call_tools(self) -> bool:
        return self.tools is not None and self.tools.choice != "none"


@dataclass(frozen=True)
class Text:
    """A prompt that is plain text."""

    text: str
    add_special_tokens: bool = True
    keep_last: int | None = None  # cut from the left to this many tokens, rather than refuse
    suffix: str = ""  # if there is one, the answer fills the gap between `text` and this


Prompt: TypeAlias = Text | list[int] | Chat


@dataclass(frozen=True)
class Constraint:
    """A form that the answer must have."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    field: str  # what the client called it


@dataclass(frozen=True)
class Markup:
    """How to read an answer that is more than text."""

    reasoning_format: ReasoningFormat | None = None
    tool_format: ToolFormat | None = None  # None if no tool may be called
    # For each tool, the JSON types that each of its parameters may have.
    tools: Mapping[str, Mapping[str, frozenset[str]]] = field(default_factory=dict)
    parallel: bool = True
    prefill: str = ""  # the answer's start, which is in the prompt already
    tokens: frozenset[int] = frozenset()  # special ones that the formats use as marks

    @property
    def labels(self) -> tuple[str, ...]:
        """Marks in the answer's text that are not shown."""
        of_reasoning = self.reasoning_format.all_labels if self.reasoning_format else ()
        return of_reasoning + (self.tool_format.labels if self.tool_format else ())


@dataclass(frozen=True)
class Encoded:
    """A prompt as the tokenizer prepared it."""

    tokens: Sequence[int]
    media: Mapping[str, Any] = field(default_factory=dict)  # the processor's arrays for images
    stop: Sequence[str] = ()  # where a turn ends, if the model has no token for that
    grammar: str | None = None
    markup: Markup = field(default_factory=Markup)
    end_tokens: Sequence[int] = ()  # beside the model's own


@dataclass(frozen=True)
class Request:
    """What a protocol asks of the service: answers to one prompt."""

    model: str
    prompt: Prompt
    sampling: SamplingParams
    echo: bool = False  # start the answer with the prompt
    skip_special_tokens: bool = True
    constraint: Constraint | None = None


@dataclass(frozen=True)
class Inputs:
    """What a protocol asks the service to embed; or, with a query, to rank."""

    items: Sequence[str | Sequence[int]]  # texts, or token ids
    field: str  # what the client called each, with {} for its index
    query: str | None = None
    instruction: str | None = None  # a prompt in the client's own words
    prompt_names: Sequence[str] = ()  # else the first of these that the model has
    needs_prompt: bool = False  # refuse if it has none of them
    truncate: bool | None = None  # None leaves that to the config
    max_tokens: int | None = None  # of each input, if that is less than the model's
    max_document_tokens: int | None = None
    first_index: int = 0  # of `items` in the request

    @property
    def size(self) -> int:
        """About how many characters there are to tokenize."""
        with_each = len(self.query or "") + len(self.instruction or "")
        return sum(len(item) + with_each for item in self.items)

    def field_of(self, index: int) -> str:
        return self.field.format(self.first_index + index)


class InputSpan(NamedTuple):
    """One input's part of a run of tokens. Its positions count from its own start."""

    length: int
    second_segment: int  # from here on the token type is 1: a pair's document
    first_pooled: int = 0  # tokens before this are a prompt that the pooling leaves out


class EncodedInputs(NamedTuple):
    """Inputs as the tokenizer prepared them, end to end."""

    tokens: "array[int]"
    spans: list[InputSpan]


@dataclass(frozen=True)
class Usage:
    """Counts of tokens. Cached ones are among the prompt's, reasoning among the completion's."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass
class RequestRecord:
    """One request from a client, which may ask for several answers. The service fills it in."""

    id: str
    key: str = ""  # a fingerprint of its API key
    model: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    first_token_at: float | None = None  # on the monotonic clock
    failovers: int = 0
    arrived_at: float = field(default_factory=time.monotonic)
    reasoning_tokens: int = 0
    key_name: str = ""
    charge: Callable[[int], None] = lambda tokens: None  # against its key's rate; it may refuse
    sent_at: float | None = None  # when its first job joined the queue
    replica: str = ""  # the last that took one of its jobs
    cold_start_s: float = 0.0  # these two are parts of the time from `sent_at` to the first token
    prefill_s: float = 0.0

    @property
    def usage(self) -> Usage:
        return Usage(
            self.prompt_tokens, self.completion_tokens, self.cached_tokens, self.reasoning_tokens
        )


@dataclass(frozen=True)
class ScoredToken:
    """A token with its log-probability, and those of the likeliest in its place."""

    piece: bytes
    offset: int  # of its first character in the answer's text
    logprob: float | None  # None for a prompt's first token
    likeliest: Sequence[tuple[bytes, float]]


@dataclass
class CallDelta:
    """More of a tool call's JSON arguments. A call's first delta has its name."""

    index: int
    name: str | None = None
    arguments: str = ""


@dataclass
class Delta:
    """New text. The last delta of an answer has `finish_reason`."""

    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)  # when `logprobs` is set
    finish_reason: FinishReason | None = None
    usage: Usage = Usage()  # of the whole request, so far
    reasoning: str = ""  # comes before `text`, and `calls` after it
    calls: list[CallDelta] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended the answer

    @property
    def has_content(self) -> bool:
        return bool(self.text or self.tokens or self.reasoning or self.calls)

    def add_call(self, call: CallDelta) -> None:
        if self.calls and self.calls[-1].index == call.index:
            self.calls[-1].arguments += call.arguments
        else:
            self.calls.append(replace(call))

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tokens += later.tokens
        for call in later.calls:
            self.add_call(call)
        self.finish_reason = later.finish_reason
        self.usage = later.usage
        self.stop_string = later.stop_string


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
    tenant: str = ""  # jobs share cached prefixes, and a turn in the queue, only within a tenant
    task: Task = "generate"
    inputs: Sequence[InputSpan] = ()  # to embed: the texts that `prompt` holds, end to end
    adapters: Mapping[str, Any] = field(default_factory=dict)  # with `adapter`: each one's files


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
    vectors: Any = None  # in an embedding job's last report: a float32 array [inputs, dimensions]
    # In the first report that has tokens, or is the last:
    replica: str = ""
    cold_start_s: float = 0.0  # of the job's wait, the part in which its model had no replica
    prefill_s: float = 0.0  # since the replica accepted it

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None
