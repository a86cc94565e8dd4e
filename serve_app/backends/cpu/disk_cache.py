"""Keeps quantized weights on disk as the kernels take them, so that the next start only reads."""

import contextlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from serve_app.backends.context import LoadContext
from serve_app.backends.cpu.matrix_file import read_matrices, write_matrices
from serve_app.errors import first_line
from serve_app.kernels.cpu.isa import HOST
from serve_app.kernels.cpu.matrix import Matrix
from serve_app.weights.cache_folders import digest, packed_file

logger = logging.getLogger(__name__)

_SMALLEST_BYTES = 32 << 20  # less than this is packed in a moment
_DISK_SHARE = 0.25  # of the space that would be free without the cache
_UNUSED_S = {".weights": 30 * 86400, ".partial": 3600}  # until a file is deleted
_PACKING_CODE = (
    "kernels/cpu/*.py",
    "backends/*.py",
    "backends/cpu/*.py",
    "models/*.py",
    "weights/**/*.py",
)


def cached(context: LoadContext, pack: Callable[[], list[Matrix]]) -> list[Matrix]:
    """What `pack` returns. Whatever is wrong with the cache costs only the time to call it."""
    if not context.quantized:
        return pack()
    path = _path(context)
    key = _key(context)
    try:
        matrices = read_matrices(path, key)
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        logger.info("Not using the weights cached in %s: %s", path, first_line(error))
    else:
        with contextlib.suppress(OSError):  # a read-only cache is still of use
            os.utime(path)
        return matrices
    matrices = pack()
    try:
        _store(path, key, matrices)
    except OSError as error:
        logger.warning("Cannot cache the weights in %s: %s", path.parent, first_line(error))
    return matrices


def _path(context: LoadContext) -> Path:
    """One for each folder and format, so that new weights or new code replace their entry."""
    config = context.config
    settings = config.quantize, config.dtype, config.bfloat16_products, context.generates
    return packed_file(context.checkpoint.path, *settings, HOST.name)


def _key(context: LoadContext) -> str:
    stats = {file.name: file.stat() for file in context.checkpoint.files}
    # A copy can keep a file's size and mtime, but not its ctime.
    stamps = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]
    package = Path(__file__).parents[2]
    code = [path.read_bytes() for glob in _PACKING_CODE for path in sorted(package.glob(glob))]
    return digest(_path(context).name, stamps, code)


def _store(path: Path, key: str, matrices: list[Matrix]) -> None:
    size = sum(matrix.nbytes for matrix in matrices)
    if size < _SMALLEST_BYTES:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    _make_room(path, size)
    # Each writer has a file of its own. Whoever has the old entry open keeps it.
    descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            write_matrices(file, key, matrices)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _make_room(path: Path, size: int) -> None:
    """Delete what has long been unused, then the least recently used until `size` more fit."""
    entries = []
    for file in path.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another replica was quicker
            stat = file.stat()
            if file.suffix in _UNUSED_S and time.time() - stat.st_mtime > _UNUSED_S[file.suffix]:
                file.unlink()
            elif file.suffix == ".weights":
                # The entry that is being replaced goes first.
                entries.append((file != path, stat.st_mtime, stat.st_size, file))
    held = sum(entry[2] for entry in entries)
    limit = _DISK_SHARE * (shutil.disk_usage(path.parent).free + held)
    if size > limit:
        raise OSError(f"they would take over {_DISK_SHARE:.0%} of the free space")
    for _, _, freed, file in sorted(entries):
        if held + size <= limit:
            break
        file.unlink(missing_ok=True)
        held -= freed
