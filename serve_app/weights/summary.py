"""What a listing says of a model's stored weights. It reads only this node's disk."""

import math
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from serve_app.weights.files import ModelFiles

_FORMATS = {".safetensors": "safetensors", ".bin": "pytorch", ".pt": "pytorch"}
_GGUF_TYPE = re.compile(r"\b(I?Q\d\w+|B?F16|F32)(-\d+-OF-\d+)?\.GGUF$")


class WeightsSummary(NamedTuple):
    """All is empty or 0 where the weights are not on this node."""

    format: str = ""
    size: int = 0  # in bytes
    modified_at: float = 0
    parameters: int = 0  # 0 unless they are safetensors of floats
    quantization: str = ""  # as a GGUF file's name tells it


def summarize(files: ModelFiles) -> WeightsSummary:
    with suppress(OSError, SafetensorError):  # loading reports a damaged file
        if paths := files.paths:
            return _summary(paths)
    return WeightsSummary()


def _summary(paths: list[Path]) -> WeightsSummary:
    stats = [path.stat() for path in paths]
    summary = WeightsSummary(
        _FORMATS.get(paths[0].suffix, "gguf"),  # those in Ollama's store have no suffix
        sum(stat.st_size for stat in stats),
        max(stat.st_mtime for stat in stats),
    )
    if summary.format == "safetensors":
        return summary._replace(parameters=_parameters(tuple(paths), summary.modified_at))
    named = _GGUF_TYPE.search(paths[0].name.upper())
    return summary._replace(quantization=named[1] if named else "")


@lru_cache(maxsize=256)
def _parameters(paths: tuple[Path, ...], modified_at: float) -> int:
    """`modified_at` is only the cache's key."""
    count = 0
    for path in paths:
        with safe_open(path, framework="numpy") as file:
            for tensor in map(file.get_slice, file.keys()):
                if "F" in tensor.get_dtype():
                    count += math.prod(tensor.get_shape())
                elif tensor.get_dtype() in ("I32", "I8", "U8"):
                    return 0  # quantized: a number may hold several weights
    return count
