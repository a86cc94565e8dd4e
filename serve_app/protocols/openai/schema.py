"""The fields that chat and completions share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic import Json as JsonText

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.limits import AtMost
from serve_app.protocols.wire import Count, Items, Json, Share, Whole, Wire
from serve_app.types import Constraint, ModelCard, SamplingParams

TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
Choices = Annotated[Items[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=20), Whole]


class StreamOptions(Wire):
    """Where a stream reports usage."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Wire):
    """A JSON schema, in the object that OpenAI wraps it in."""

    json_schema: Json = Field({}, alias="schema")


class ResponseFormat(Wire):
    """OpenAI's way to ask for JSON."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self, field: str) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return Constraint("json", {"type": "object"}, field)
        if self.json_schema is None:
            raise RequestError(f"'{field}' of type 'json_schema' needs a schema.", field)
        return Constraint("json", self.json_schema.json_schema, field)


class StructuredOutputs(Wire):
    """vLLM's way to constrain an answer."""

    schema_: Json | JsonText[Json] | None = Field(None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class GenerationBody(Wire):
    """The fields that the bodies of chat and completion requests share."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "audio": (),
        "modalities": (["text"],),
        "web_search_options": (),
        "use_beam_search": (False,),
        "typical_p": (1,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "truncate_prompt_tokens": (),
        "include_stop_str_in_output": (False,),
        "documents": ([],),
    }

    model: str | None = None
    n: Annotated[int, Field(ge=1), Whole, BeforeValidator(AtMost("n"))] = 1
    best_of: Annotated[int, Whole] | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    skip_special_tokens: bool = True

    # Named as in SamplingParams. The defaults of unset ones come from there, or from the model.
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: wire.TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: wire.RepetitionPenalty | None = None
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    seed: wire.Seed | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[dict[TokenKey, Bias], BeforeValidator(AtMost(4096))] = Field({})
    stop: wire.Stops = Field([])
    stop_token_ids: Items[int] = Field([], max_length=1024)

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_construct()
    guided_json: Json | JsonText[Json] | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def sampling(self, card: ModelCard, **fields: Any) -> SamplingParams:
        """`fields` are the route's own."""
        if self.best_of not in (None, self.n):
            raise RequestError("This server does not support 'best_of' other than 'n'.", "best_of")
        shared = GenerationBody.model_fields.keys() & SamplingParams.__dataclass_fields__
        given = {name: getattr(self, name) for name in shared}
        given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return wire.sampling(card, **given | fields)

    def constraint(self) -> Constraint | None:
        outputs = self.structured_outputs
        asked = [
            self.response_format.constraint("response_format"),
            Constraint("json", outputs.schema_, "structured_outputs"),
            Constraint("regex", outputs.regex, "structured_outputs"),
            Constraint("choice", outputs.choice, "structured_outputs"),
            Constraint("grammar", outputs.grammar, "structured_outputs"),
            Constraint("json", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
            Constraint("grammar", self.guided_grammar, "guided_grammar"),
        ]
        given = [constraint for constraint in asked if constraint and constraint.value is not None]
        if len(given) > 1:
            first, second = (constraint.field for constraint in given[:2])
            raise RequestError(f"'{first}' and '{second}' both constrain the answer.", second)
        return given[0] if given else None
