"""Processors: what transformers has in place of a tokenizer for a model that takes images."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from serve_app.weights.files import read_json

logger = logging.getLogger(__name__)


def load_processor(folder: Path, **options: Any) -> Any:
    """Or, if that needs torchvision and there is none, the tokenizer, which is enough for text."""
    try:
        return AutoProcessor.from_pretrained(folder, **options)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
    logger.warning("%s is served for text only, since its images need torchvision.", folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    processors_own = read_json(folder / "chat_template.json", required=False).get("chat_template")
    tokenizer.chat_template = processors_own or tokenizer.chat_template
    return tokenizer


def spelt_token(tokenizer: Any, value: Any) -> str | None:
    """An added token, as all control tokens are, that a text anywhere in `value` spells."""
    text = "\0".join(_texts(value))
    return next((token for token in tokenizer.get_added_vocab() if token in text), None)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
