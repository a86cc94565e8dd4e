"""What a listing says of a model's stored weights. It reads only this node's disk."""

import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from serve_app.weights.files import ModelFiles
from serve_app.weights.selection import weight_files

_FORMATS = {".safetensors": "safetensors", ".bin": "pytorch", ".pt": "pytorch"}


class WeightsSummary(NamedTuple):
    """All is empty or 0 where the weights are not on this node."""

    format: str = ""
    size: int = 0  # in bytes
    modified_at: float = 0
    parameters: int = 0  # 0 unless they are safetensors of floats


def summarize(files: ModelFiles) -> WeightsSummary:
    with suppress(OSError, SafetensorError):  # loading reports a damaged file
        if paths := _weight_paths(files.checkpoint_path):
            stats = [path.stat() for path in paths]
            format = _FORMATS.get(paths[-1].suffix, "gguf")
            modified_at = max(stat.st_mtime for stat in stats)
            parameters = _parameters(tuple(paths), modified_at) if format == "safetensors" else 0
            size = sum(stat.st_size for stat in stats)
            return WeightsSummary(format, size, modified_at, parameters)
    return WeightsSummary()


def _weight_paths(checkpoint: Path) -> list[Path]:
    if checkpoint.is_file():
        return [checkpoint]
    names = [path.name for path in checkpoint.iterdir()]
    return [checkpoint / name for name in weight_files(names, checkpoint)]


@lru_cache(maxsize=256)
def _parameters(paths: tuple[Path, ...], modified_at: float) -> int:
    count = 0
    for path in paths:
        with safe_open(path, framework="numpy") as file:
            for tensor in map(file.get_slice, file.keys()):
                if "F" in tensor.get_dtype():
                    count += math.prod(tensor.get_shape())
                elif tensor.get_dtype() in ("I32", "I8", "U8"):
                    return 0  # quantized: a number may hold several weights
    return count
