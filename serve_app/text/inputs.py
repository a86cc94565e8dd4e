"""From texts to embed, or pairs to rank, to their token ids."""

from array import array
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from tokenizers import Tokenizer

from serve_app.errors import RequestError, input_too_long, unknown_token
from serve_app.text.openai_tokens import openai_text
from serve_app.types import EncodedInputs, Inputs, InputSpan, ModelCard
from serve_app.weights.pooling import PoolingSpec

# No real text has this many characters a token. So the rest of a longer one need not be read.
_MOST_CHARACTERS_A_TOKEN = 64

# Qwen3-Reranker was trained on exactly these words.
_QUESTION_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_QUESTION = "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: "
_QUESTION_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class _Frame(NamedTuple):
    """The tokens that go around a text, or around a query and a document."""

    start: list[int]
    middle: list[int]
    end: list[int]
    has_second_type: bool = False

    @property
    def length(self) -> int:
        return len(self.start) + len(self.middle) + len(self.end)


class InputEncoder:
    """Tokenizes for one model that embeds or reranks, as sentence-transformers does.

    It takes over its tokenizer. It needs no transformers, so an ingress can have a copy.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        card: ModelCard,
        pooling: PoolingSpec,
        truncate: bool,
        has_token_types: bool,
    ) -> None:
        tokenizer.no_padding()  # a tokenizer.json may ask for both
        tokenizer.no_truncation()
        self._tokenizer = tokenizer
        self._card = card
        self._pooling = pooling
        self._truncate = truncate
        self._has_token_types = has_token_types  # a tokenizer gives them even if the model has none
        self._most_characters = _MOST_CHARACTERS_A_TOKEN * card.max_context
        if pooling.asks_question:
            start, end = self._tokenize([_QUESTION_START, _QUESTION_END])
            self._frame = _Frame(start, [], end)
        else:
            self._frame = _probe_frame(tokenizer, is_pair=card.task == "rerank")

    def encode(self, inputs: Inputs) -> EncodedInputs:
        """Raises RequestError for a text that is empty, or too long and not to be cut."""
        prefix = self._prompt(inputs)
        if self._tokenizer.encode_special_tokens != self._pooling.asks_question:
            # A document must not be able to end the user's turn, and answer for the model. This is
            # set here, since a copy of a tokenizer loses it.
            self._tokenizer.encode_special_tokens = self._pooling.asks_question
        query: list[int] = []
        if self._pooling.asks_question:
            question = {"instruction": prefix or _INSTRUCTION, "query": inputs.query or ""}
            prefix = _QUESTION.format(**question)
        elif inputs.query is not None:
            [query] = self._tokenize([prefix + inputs.query])
            prefix = ""
        first_pooled = 0
        if prefix and not self._pooling.pools_prompt:
            first_pooled = len(self._frame.start) + len(*self._tokenize([prefix]))
        encoded = EncodedInputs(array("i"), [])
        for index, body in enumerate(self._bodies(inputs, prefix)):
            first, second = self._fit(query, body, inputs, index)
            start = [*self._frame.start, *first, *self._frame.middle]
            tokens = [*start, *second, *self._frame.end]
            self._check(tokens, inputs.field_of(index))
            second_segment = (
                len(start) if self._has_token_types and self._frame.has_second_type else len(tokens)
            )
            encoded.tokens.extend(tokens)
            span = InputSpan(len(tokens), second_segment, min(first_pooled, len(tokens) - 1))
            encoded.spans.append(span)
        return encoded

    def _check(self, tokens: list[int], field: str) -> None:
        if not tokens:
            raise RequestError(f"'{field}' has no tokens.", field)
        if max(tokens) >= self._card.vocabulary:
            raise unknown_token(max(tokens), self._card.vocabulary, field)

    def _prompt(self, inputs: Inputs) -> str:
        if inputs.instruction is not None:
            return inputs.instruction
        prompts = self._pooling.prompts
        for name in inputs.prompt_names:
            if name in prompts:
                return prompts[name]
        if inputs.prompt_names and inputs.needs_prompt:
            known = f"its prompts are {', '.join(prompts)}" if prompts else "it has none"
            problem = f"{self._card.name!r} has no prompt {inputs.prompt_names[0]!r}; {known}."
            raise RequestError(problem, "prompt_name")
        return prompts.get(self._pooling.default_prompt or "", "")

    def _bodies(self, inputs: Inputs, prefix: str) -> list[list[int]]:
        """Each input's tokens, without the frame."""
        own = {}
        texts = []
        for index, item in enumerate(inputs.items):
            if isinstance(item, str):
                texts.append(prefix + item)
            elif self._is_framed(item):
                own[index] = list(item[len(self._frame.start) : len(item) - len(self._frame.end)])
                texts.append("")
            else:
                texts.append(prefix + openai_text(item, inputs.field_of(index)))
        bodies = [own.get(index, body) for index, body in enumerate(self._tokenize(texts))]
        for index, text in enumerate(texts):
            if len(text) > self._most_characters and not self._may_cut(inputs):
                tokens = f"at least {len(bodies[index]) + self._frame.length}"
                size = f"{len(text)} characters and {tokens}"
                raise input_too_long(self._card.max_context, size, inputs.field_of(index))
        return bodies

    def _is_framed(self, tokens: Sequence[int]) -> bool:
        """Then they are the model's own ids. Others are OpenAI's, which its clients send."""
        start, _, end, _ = self._frame
        has_room = len(tokens) >= self._frame.length
        ending = tokens[len(tokens) - len(end) :]
        return has_room and list(tokens[: len(start)]) == start and list(ending) == end

    def _may_cut(self, inputs: Inputs) -> bool:
        return self._truncate if inputs.truncate is None else inputs.truncate

    def _fit(
        self, query: list[int], body: list[int], inputs: Inputs, index: int
    ) -> tuple[list[int], list[int]]:
        """Cut the longer of the two first, as transformers' `longest_first` does."""
        limit = min(self._card.max_context, inputs.max_tokens or self._card.max_context)
        body = body[: inputs.max_document_tokens]
        room = limit - self._frame.length
        if len(query) + len(body) <= room:
            return query, body
        if not self._may_cut(inputs) or room < 1:
            tokens = len(query) + len(body) + self._frame.length
            raise input_too_long(limit, tokens, inputs.field_of(index))
        if len(query) > len(body):
            body = body[: room // 2]
            return query[: room - len(body)], body
        query = query[: room // 2]
        return query, body[: room - len(query)]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        texts = [text[: self._most_characters] for text in texts]
        if self._pooling.lowercase:
            texts = [text.lower() for text in texts]
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


def _probe_frame(tokenizer: Tokenizer, is_pair: bool) -> _Frame:
    encoding = tokenizer.encode("a", "a" if is_pair else None)
    tokens = encoding.ids
    is_added = encoding.special_tokens_mask
    start = len(list(takewhile(bool, is_added)))
    end = len(tokens) - len(list(takewhile(bool, reversed(is_added))))
    middle = [tokens[index] for index in range(start, end) if is_added[index]]
    return _Frame(tokens[:start], middle, tokens[end:], any(encoding.type_ids))
