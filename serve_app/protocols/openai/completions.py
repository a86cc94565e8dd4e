"""POST /v1/completions"""

from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field, Tag
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.errors import RequestError
from serve_app.markup.tool_formats import OBSERVATION
from serve_app.protocols.http import context_of, read_body
from serve_app.protocols.limits import AtMost
from serve_app.protocols.openai.replies import Reply, token_bytes, token_text
from serve_app.protocols.openai.schema import GenerationBody, TopLogprobs
from serve_app.protocols.wire import Items, Json, Wire
from serve_app.service import Service
from serve_app.types import Delta, Prompt, Request, ScoredToken, Text

_DEFAULT_MAX_TOKENS = 256
_MAX_CHOICES = 2048


def _as_prompts(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise ValueError("it must be a text, a list of token ids, or a list of those")
    is_list = isinstance(value, list) and value and isinstance(value[0], str | list)
    return {"<many>": value} if is_list else {"<one>": value}


OnePrompt = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[Items[int], Tag("<tokens>")],
    Discriminator(lambda value: "<text>" if isinstance(value, str) else "<tokens>"),
]
ManyPrompts = Annotated[Items[OnePrompt], Field(min_length=1), BeforeValidator(AtMost("prompts"))]


class _Prompts(Wire):
    """One prompt or several, told apart first so that an error names the right place."""

    one: OnePrompt = Field("", alias="<one>")
    many: ManyPrompts = Field([], alias="<many>")


class CompletionBody(GenerationBody):
    """The body of a completion request."""

    prompt: Annotated[
        _Prompts, BeforeValidator(_as_prompts, json_schema_input_type=OnePrompt | ManyPrompts)
    ]
    suffix: str = ""
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    functions: Items[Json] = Field([])  # for a ReAct prompt that the client wrote itself

    def prompts(self) -> list[Prompt]:
        given = self.prompt.many or [self.prompt.one]
        if self.suffix and (self.echo or not all(isinstance(one, str) for one in given)):
            raise RequestError("'suffix' needs a 'prompt' that is text, and no 'echo'.", "suffix")
        return [
            Text(one, self.add_special_tokens, suffix=self.suffix) if isinstance(one, str) else one
            for one in given
        ]


async def create_completion(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, CompletionBody)
    card = service.card(body.model)
    prompts = body.prompts()
    limits = context_of(http.scope).limits
    if len(prompts) * body.n > (most := max(_MAX_CHOICES, limits.prompts, limits.n)):
        raise RequestError(f"'prompt' and 'n' ask for more than {most} answers.", "prompt")
    default_limit = max(_DEFAULT_MAX_TOKENS, body.min_tokens or 0)
    sampling = body.sampling(
        card,
        max_tokens=default_limit if body.max_tokens is None else body.max_tokens,
        stop=[*body.stop, OBSERVATION] if body.functions else body.stop,
        logprobs=body.logprobs,
        score_prompt=body.echo and body.logprobs is not None,
    )
    options = body.echo, body.skip_special_tokens, body.constraint()
    requests = [Request(card.name, prompt, sampling, *options) for prompt in prompts]
    generations = [await service.prepare(request) for request in requests]
    return await Reply(body, _CompletionShape(bool(body.functions)), generations).send(http)


class _CompletionShape:
    """How a completion reply spells a choice."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, has_functions: bool) -> None:
        self._has_functions = has_functions

    def whole(self, answer: Delta) -> Json:
        logprobs = {
            "tokens": [token_text(token.piece) for token in answer.tokens],
            "token_logprobs": [token.logprob for token in answer.tokens],
            "top_logprobs": [_top_logprobs(token) for token in answer.tokens],
            "text_offset": [token.offset for token in answer.tokens],
        }
        calls = self._has_functions and answer.stop_string == OBSERVATION
        return {
            "text": answer.text,
            "logprobs": logprobs if answer.tokens else None,
            "finish_reason": "function_call" if calls else answer.finish_reason,
        }

    def chunk(self, delta: Delta, first: bool) -> Json:
        return self.whole(delta)


def _top_logprobs(token: ScoredToken) -> dict[str, float] | None:
    if token.logprob is None:
        return None
    # The chosen token is always listed. A letter and its byte token read the same, so the second
    # of them is spelt as bytes.
    top = {token_text(token.piece): token.logprob}
    for piece, logprob in token.likeliest:
        if (piece, logprob) != (token.piece, token.logprob):
            top[token_bytes(piece) if token_text(piece) in top else token_text(piece)] = logprob
    return dict(sorted(top.items(), key=lambda item: -item[1]))
