"""Token ids of OpenAI's embedding models, which LangChain sends in place of text to any server."""

from collections.abc import Sequence
from contextlib import suppress

from serve_app.errors import RequestError

_ADVICE = "Send text; in LangChain, set check_embedding_ctx_length=False."


def openai_text(tokens: Sequence[int], field: str) -> str:
    """Refuses ids that OpenAI's tokenizer would not have written: they spell nonsense."""
    import tiktoken  # few servers ever need it

    not_ours = f"'{field}' has token ids without the special tokens of this model's tokenizer"
    try:
        encoding = tiktoken.get_encoding("cl100k_base")
    except (OSError, ValueError):
        problem = f"{not_ours}, and OpenAI's vocabulary could not be downloaded. {_ADVICE}"
        raise RequestError(problem, field) from None
    with suppress(KeyError):  # an id that it does not have
        text = encoding.decode(tokens)
        if encoding.encode(text, allowed_special="all") == list(tokens):
            return text
    raise RequestError(f"{not_ours}, which are not OpenAI's either. {_ADVICE}", field)
