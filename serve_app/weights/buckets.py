"""Models in S3 and Google Cloud Storage, copied once to each node."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from serve_app.errors import SetupError, first_line
from serve_app.weights.cache_folders import cache_folder, digest
from serve_app.weights.selection import possible_weights, small_files, weight_files
from serve_app.weights.transfers import Advance, Transfer, run_transfers

_URI_OPTIONS = {"s3": "", "gs": "?retry_limit_seconds=10"}  # Google's client would try for 15 min
# No credentials and no options, since a source appears in logs and may come through the API.
_SOURCE = re.compile(r"(s3|gs)://[a-z0-9][a-z0-9._-]*(/(?!\.\.?(/|$))[^/?\x00-\x1f]+)*")
_VERSION = re.compile(r"[0-9a-f]{32}")
_PIECE_BYTES = 16 << 20


def is_remote(source: str) -> bool:
    return source.startswith(("s3://", "gs://"))


@dataclass(frozen=True)
class BucketSnapshot:
    """The files under a prefix, as they were at one time. They arrive all together or not at all.

    A bucket has no commits, so the version is a digest of the files' names, sizes and times.
    """

    source: str
    version: str

    @classmethod
    def locate(cls, source: str, version: str | None) -> Self:
        source = source.rstrip("/")
        if not _SOURCE.fullmatch(source):
            raise SetupError(
                "a source in a bucket is s3://BUCKET/FOLDER or gs://BUCKET/FOLDER, with no '..'; "
                "credentials and endpoints come from the environment"
            )
        if version and not _VERSION.fullmatch(version):
            raise SetupError(f"{source!r} is in a bucket, which has no revision {version!r}")
        if version:
            return cls(source, version)
        with _connected(source) as store:
            return cls(source, _version(_listing(store, source)))

    @property
    def path(self) -> Path:
        return self._home / "whole"

    def folder(self) -> Path:
        if self.path.exists():
            return self.path
        return self._copy(self._home / "small", small_files)

    def weights_folder(self) -> Path:
        small = self.folder()
        return self._copy(self.path, lambda names: small_files(names) + weight_files(names, small))

    def downloaded_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._home.rglob("*") if path.is_file())

    def remove(self) -> None:
        for folder in (self.path, self._home / "small"):
            with _partial_copy(folder) as doomed:
                if folder.exists():
                    folder.rename(doomed)  # so that no reader finds half of it

    @property
    def _home(self) -> Path:
        return cache_folder("buckets") / digest(self.source) / self.version

    def _copy(self, folder: Path, select: Callable[[Collection[str]], list[str]]) -> Path:
        if folder.exists():
            return folder
        with _connected(self.source) as store, _partial_copy(folder) as copy:
            if not folder.exists():  # else another process fetched it while we waited
                objects = self._unchanged_listing(store)
                _download(store, {copy / name: objects[name] for name in select(objects)})
                self._unchanged_listing(store)
                copy.mkdir(exist_ok=True)
                copy.rename(folder)
        return folder

    def _unchanged_listing(self, store: Any) -> dict[str, Any]:
        objects = _listing(store, self.source)
        if _version(objects) != self.version:
            raise SetupError(
                f"the files in {self.source!r} have changed from version {self.version} to "
                f"{_version(objects)}; add the model again to serve the new ones"
            )
        return objects


@contextmanager
def _connected(source: str) -> Iterator[Any]:
    """The file system of the source's bucket. A failure in it becomes a SetupError."""
    try:
        import pyarrow.fs
    except ImportError:
        raise SetupError(f"{source!r} needs pyarrow: pip install 'tokenray[buckets]'") from None
    scheme, _, path = source.partition("://")
    bucket = path.partition("/")[0]
    try:
        yield pyarrow.fs.FileSystem.from_uri(f"{scheme}://{bucket}{_URI_OPTIONS[scheme]}")[0]
    except (OSError, pyarrow.ArrowException) as error:
        raise SetupError(f"cannot fetch {source!r}: {first_line(error)}") from None


def _listing(store: Any, source: str) -> dict[str, Any]:
    """pyarrow's FileInfo of each object that may be part of the model, by relative name."""
    from pyarrow.fs import FileSelector

    prefix = source.partition("://")[2]
    found = store.get_file_info(FileSelector(prefix, recursive=True, allow_not_found=True))
    objects = {info.path.removeprefix(f"{prefix}/"): info for info in found if info.is_file}
    # The selection admits no name that leads out of the folder, such as ../config.json.
    names = small_files(objects) + possible_weights(objects)
    if not names:
        raise SetupError(f"{source!r} holds no model; name the folder that has its files")
    return {name: objects[name] for name in sorted(names)}


def _version(objects: Mapping[str, Any]) -> str:
    return digest([(name, info.size, info.mtime_ns) for name, info in objects.items()])


@contextmanager
def _partial_copy(folder: Path) -> Iterator[Path]:
    """A path beside `folder` that is one process's at a time, and is cleared before and after."""
    copy = folder.with_suffix(".partial")
    with FileLock(folder.with_suffix(".lock")):
        shutil.rmtree(copy, ignore_errors=True)  # what a killed process left
        try:
            yield copy
        finally:
            shutil.rmtree(copy, ignore_errors=True)


def _download(store: Any, objects: Mapping[Path, Any]) -> None:
    transfers: list[Transfer] = []
    for path, info in objects.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        # One connection is slow, and a model may be one file. But to read a part of an object of
        # Google's, pyarrow holds the GIL while it waits for the network.
        step = _PIECE_BYTES if store.type_name == "s3" else info.size or 1
        for start in range(0, info.size, step):
            end = min(start + step, info.size)
            transfers.append(partial(_copy_range, store, info.path, path, start, end))
    run_transfers(transfers, sum(info.size for info in objects.values()))


def _copy_range(store: Any, key: str, path: Path, start: int, end: int, advance: Advance) -> None:
    opened = store.open_input_file(key) if start else store.open_input_stream(key, None)
    with opened as remote, path.open("r+b") as file:
        if start:
            remote.seek(start)
            file.seek(start)
        while left := end - file.tell():
            piece = remote.read(min(left, _PIECE_BYTES))
            if not piece:
                raise OSError(f"{path.name} ended early")
            advance(file.write(piece))
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave a whole folder of empty files
