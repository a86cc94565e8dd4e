"""Where a model's files are: a folder, one revision on the Hugging Face hub, or a bucket."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from serve_app.errors import SetupError, first_line
from serve_app.weights.buckets import BucketSnapshot, is_remote
from serve_app.weights.hub import HubSnapshot
from serve_app.weights.transfers import progress_bar


@dataclass(frozen=True)
class ModelFiles:
    """The address of a model, a tokenizer or an adapter, from which any node can fetch it."""

    source: str  # an absolute folder, a hub name, or a URL in a bucket
    commit: str | None = None  # None for a folder. Fixed once, so that all replicas agree

    @classmethod
    def locate(cls, source: str, revision: str | None = None) -> Self:
        if is_remote(source):
            snapshot = BucketSnapshot.locate(source, revision)
            return cls(snapshot.source, snapshot.version)
        folder = Path(source).expanduser()
        if folder.is_dir():
            if revision:
                raise SetupError(f"{source!r} is a folder, which has no revision {revision!r}")
            return cls(str(folder.resolve()))
        if folder.exists():
            raise SetupError(f"{source!r} is a file; name the folder that holds it")
        if source.startswith(("/", ".", "~")):
            raise SetupError(f"there is no folder {source!r}")
        return cls(source, HubSnapshot.locate(source, revision).commit)

    @property
    def snapshot(self) -> HubSnapshot | BucketSnapshot | None:
        """What is downloaded. None for a folder, which is read in place."""
        if self.commit is None:
            return None
        kind = BucketSnapshot if is_remote(self.source) else HubSnapshot
        return kind(self.source, self.commit)

    @property
    def checkpoint_path(self) -> Path:
        """The `path` of its `Checkpoint` on this node, whether or not it has been fetched."""
        return self.snapshot.path if self.snapshot else Path(self.source)

    def folder(self) -> Path:
        """A local folder with everything but, perhaps, the weights."""
        return self.snapshot.folder() if self.snapshot else Path(self.source)

    def weights_folder(self, progress: bool = False) -> Path:
        with progress_bar(self.source) if progress else nullcontext():
            return self.snapshot.weights_folder() if self.snapshot else Path(self.source)


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if required:
            raise SetupError(f"{path.parent} has no {path.name}") from None
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content
