"""Where this node keeps what it has fetched from buckets, and the weights that it has packed."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def cache_folder(kind: str) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches / "tokenray" / kind


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def packed_file(checkpoint: Path, *settings: object) -> Path:
    return cache_folder("weights") / f"{digest(str(checkpoint))}-{digest(*settings)}.weights"


def packed_files(checkpoint: Path) -> list[Path]:
    """Under whatever settings."""
    return sorted(cache_folder("weights").glob(f"{digest(str(checkpoint))}-*.weights"))


def files_in(folder: Path) -> list[Path]:
    """At any depth. Unlike `rglob`, this survives a folder that is renamed meanwhile."""
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def total_size(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with suppress(FileNotFoundError):  # a download or a removal is under way
            total += file.stat().st_size
    return total
