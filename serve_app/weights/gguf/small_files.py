"""The folder of transformers' small files that stands for a GGUF header."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from serve_app.errors import SetupError, first_line
from serve_app.weights.gguf.contents import Contents
from serve_app.weights.gguf.settings import generation_config, model_config
from serve_app.weights.gguf.sources import Shard
from serve_app.weights.gguf.tokenizer import build_tokenizer, tokenizer_config
from serve_app.weights.gguf.vocabulary import Vocabulary


def write_small_files(shards: Sequence[Shard], folder: Path) -> None:
    """Each appears whole, and config.json last, so replicas may do this at the same time."""
    contents = Contents(shards)
    vocabulary = Vocabulary(contents.metadata)
    config = model_config(contents, vocabulary)
    texts = {
        "tokenizer.json": build_tokenizer(vocabulary, config["model_type"]).to_str(),
        "tokenizer_config.json": json.dumps(tokenizer_config(contents.metadata, vocabulary)),
        "generation_config.json": json.dumps(generation_config(contents.metadata)),
        "config.json": json.dumps(config, indent=2),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            descriptor, partial_file = tempfile.mkstemp(".partial", dir=folder)
            with os.fdopen(descriptor, "wb") as file:
                file.write(text.encode())
            Path(partial_file).replace(folder / name)
    except OSError as error:
        problem = f"cannot write its tokenizer to {folder}: {first_line(error)}"
        raise SetupError(f"{problem}; set XDG_CACHE_HOME to a folder that can be written") from None
