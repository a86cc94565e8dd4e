"""Where compiled kernels are kept. It imports no Numba, so that the launcher can look there."""

import hashlib
import os
from functools import cache
from pathlib import Path


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or caches / "tokenray" / "kernels")
    return root / _digest_of_sources()


@cache
def _digest_of_sources() -> str:
    """Numba notices a change only in an entry point's own file, so all sources name the folder."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]
