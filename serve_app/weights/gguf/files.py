"""A GGUF model's address. Every model's description imports this, so it needs no `gguf` package."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from serve_app.errors import SetupError, first_line
from serve_app.weights.cache_folders import cache_folder, digest
from serve_app.weights.files import ModelFiles
from serve_app.weights.gguf.hub import GgufSnapshot
from serve_app.weights.gguf.sources import OLLAMA_PREFIX, Shard, choose, ollama_blob, shard_names
from serve_app.weights.hub import HubSnapshot
from serve_app.weights.transfers import progress_bar

_ON_THE_HUB = re.compile(
    r"(?:(?:hf|huggingface)\.co/)?(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<quantization>[\w.-]+)|/(?P<file>.+\.gguf))?",
    re.ASCII,
)


@dataclass(frozen=True)
class GgufFiles(ModelFiles):
    """`source` is a hub name, or the absolute path of the first shard."""

    names: tuple[str, ...] = ()  # of the shards: in the repository, or beside the first

    @property
    def snapshot(self) -> GgufSnapshot | None:
        return GgufSnapshot(self.source, self.commit, self.names) if self.commit else None

    @property
    def paths(self) -> list[Path]:
        """Of the shards on this node, whether or not they have been fetched."""
        folder = self.snapshot.path if self.snapshot else Path(self.source).parent
        return [folder / name for name in self.names]

    @property
    def checkpoint_path(self) -> Path:
        """Another for each version of the files, and of the code that converts them."""
        stats = [path.stat() for path in self.paths if not self.commit and path.exists()]
        stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        return cache_folder("gguf") / digest(self.source, self.commit, self.names, stamps, code)

    def shards(self) -> list[Shard]:
        """Here if they have been fetched, and else on the hub."""
        if self.snapshot and not all(path.exists() for path in self.paths):
            return self.snapshot.remote_shards()
        return [_local_shard(path) for path in self.paths]

    def folder(self) -> Path:
        folder = self.checkpoint_path
        if not (folder / "config.json").exists():
            from serve_app.weights.gguf.small_files import write_small_files

            write_small_files(self.shards(), folder)
        return folder

    def weights_folder(self, progress: bool = False) -> Path:
        folder = self.folder()  # first, since it refuses what we cannot serve
        if self.snapshot:
            with progress_bar(self.source) if progress else nullcontext():
                self.snapshot.download(self.names)
        return folder


def locate_model(source: str, revision: str | None = None) -> ModelFiles:
    """As `ModelFiles.locate`, for a source that may be GGUF too."""
    if path := _local_gguf(source):
        if revision:
            raise SetupError(f"{source!r} is a file, which has no revision {revision!r}")
        names = shard_names(path.name)
        return GgufFiles(str(path.parent.resolve() / names[0]), names=tuple(names))
    match = None if Path(source).is_dir() else _ON_THE_HUB.fullmatch(source)
    if not match or not (match["quantization"] or source.lower().endswith(("-gguf", ".gguf"))):
        return ModelFiles.locate(source, revision)
    snapshot = HubSnapshot.locate(match["name"], revision)
    first = match["file"] or choose(repr(snapshot.name), snapshot.sizes(), match["quantization"])
    if ".." in first.split("/") or first.startswith("/"):
        raise SetupError(f"{source!r} names no file in a repository")
    return GgufFiles(snapshot.name, snapshot.commit, tuple(shard_names(first)))


def _local_gguf(source: str) -> Path | None:
    if source.startswith(OLLAMA_PREFIX):
        return ollama_blob(source)
    path = Path(source).expanduser()
    if path.is_dir():
        names = [file.name for file in path.glob("*.gguf")]
        has_others = any(path.glob("*.safetensors")) or any(path.glob("*.bin"))
        return path / choose(str(path), names, None) if names and not has_others else None
    if not source.lower().endswith(".gguf"):
        return None
    if "://" in source:
        raise SetupError("a GGUF file is read from a disk or from the hub; download it first")
    is_path = source.startswith(("/", ".", "~")) or source.count("/") < 2
    return path if is_path or path.exists() else None


def _local_shard(path: Path) -> Shard:
    if not path.is_file():
        raise SetupError(f"there is no file {path}")
    return Shard(str(path), path.stat().st_size, partial(_opened, path))


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise SetupError(f"cannot read {path}: {first_line(error)}") from None
