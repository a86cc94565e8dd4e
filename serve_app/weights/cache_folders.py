"""Where this node keeps what it has fetched from buckets, and the weights that it has packed."""

import hashlib
import os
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
