"""A GGUF file's tokens, and which of them have a role."""

from typing import Any

import numpy as np
from gguf.constants import TokenType

from serve_app.errors import SetupError
from serve_app.weights.gguf.metadata import Metadata

# A file has keys for at most three end tokens, and often uses one. Like llama.cpp, we know more.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<eos>",
)


class Vocabulary:
    """The keys under `tokenizer.ggml`."""

    def __init__(self, metadata: Metadata) -> None:
        self.keys = metadata.under("tokenizer.ggml")
        self.tokens: list[str] = self.keys.need("tokens", list)
        self.types = self.for_each_token("token_type", TokenType.NORMAL)
        self.ids: dict[str, int] = {}
        for index, token in enumerate(self.tokens):
            while not token or token in self.ids:  # no text can be two tokens; the first gets it
                token = f"[{token}:{index}]"
            self.ids[token] = index
        self.tokens = list(self.ids)

    def for_each_token(self, key: str, default: float) -> list[Any]:
        values = self.keys.get(key, np.ndarray)
        if values is None:
            return [default] * len(self.tokens)
        if len(values) != len(self.tokens):
            raise SetupError(f"it has {len(self.tokens)} tokens, and {key} has {len(values)}")
        return list(values.tolist())

    def special_id(self, role: str) -> int | None:
        index = self.keys.get(f"{role}_token_id", int)
        if index is not None and index >= len(self.tokens):
            raise SetupError(f"its {role} token is {index}, and it has {len(self.tokens)} tokens")
        return index

    def special(self, role: str) -> str | None:
        index = self.special_id(role)
        return None if index is None else self.tokens[index]

    def end_tokens(self) -> list[int]:
        stated = [self.special_id(role) for role in ("eos", "eot", "eom")]
        known = {name: self.ids[name] for name in _END_TOKENS if name in self.ids}
        ends = [index for index in [*stated, *known.values()] if index is not None]
        if "<|return|>" in known:  # in gpt-oss, <|end|> ends only one message of a turn
            ends = [index for index in ends if index != known.get("<|end|>")]
        return list(dict.fromkeys(ends))
