"""One GGUF model of a repository on the hub, which may hold a dozen."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

import httpx2
from huggingface_hub import HfFileSystem

from serve_app.errors import SetupError, first_line
from serve_app.weights.gguf.sources import Shard
from serve_app.weights.hub import HubSnapshot

_BLOCK_BYTES = 4 << 20  # of a request for a part of a header


@dataclass(frozen=True)
class GgufSnapshot(HubSnapshot):
    """Only `names` are fetched, counted and removed."""

    names: tuple[str, ...] = ()

    def remote_shards(self) -> list[Shard]:
        """To read their headers without the download."""
        sizes = self.sizes()
        if missing := [name for name in self.names if name not in sizes]:
            raise SetupError(f"{self.name!r} has no {missing[0]}")
        return [
            Shard(name, sizes[name], partial(self._open, name, sizes[name])) for name in self.names
        ]

    def downloaded_bytes(self) -> int:
        paths = (self.path / name for name in self.names)
        return sum(path.stat().st_size for path in paths if path.exists())

    def remove(self) -> None:
        """A file that another commit shares stays."""
        for name in self.names:
            link = self.path / name
            blob = link.resolve()
            link.unlink(missing_ok=True)
            if all(other.resolve() != blob for other in self.path.parent.rglob("*")):
                blob.unlink(missing_ok=True)

    @contextmanager
    def _open(self, name: str, size: int) -> Iterator[IO[bytes]]:
        path = f"{self.name}@{self.commit}/{name}"
        hub = HfFileSystem(skip_instance_cache=True)  # a shared one remembers its failures
        try:
            with hub.open(path, "rb", block_size=_BLOCK_BYTES, size=size) as file:
                yield file
        except (OSError, httpx2.HTTPError) as error:
            raise SetupError(f"cannot read {name} on the hub: {first_line(error)}") from None
