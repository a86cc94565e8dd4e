"""Models on the Hugging Face hub, kept in the cache that its other clients share."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import disable_progress_bars
from tqdm import tqdm

from serve_app.errors import SetupError, first_line
from serve_app.weights.cache_folders import files_in, total_size
from serve_app.weights.selection import small_files, weight_files
from serve_app.weights.transfers import Advance, run_transfers

# `_list_files` asks for settings, and a repository of GGUF files has none. No cause to warn.
logging.getLogger(huggingface_hub.snapshot_download.__module__).addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)


@dataclass(frozen=True)
class HubSnapshot:
    """One commit of a repository. Each file arrives whole or not at all."""

    name: str
    commit: str

    @classmethod
    def locate(cls, name: str, revision: str | None) -> Self:
        """A file tells the commit, since a mirror may list a newer one than it has the files of."""
        with _explaining(name, revision), disable_progress_bars():
            with suppress(errors.EntryNotFoundError):  # adapters and GGUF files have no config.json
                config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
                revision = Path(config).parent.name
            return cls(name, _list_files(name, revision))

    @property
    def path(self) -> Path:
        repository = repo_folder_name(repo_id=self.name, repo_type="model")
        return Path(constants.HF_HUB_CACHE).resolve() / repository / "snapshots" / self.commit

    def folder(self) -> Path:
        return self.download(small_files(self.sizes()))

    def weights_folder(self) -> Path:
        return self.download(weight_files(self.sizes(), self.folder()))

    def sizes(self) -> dict[str, int]:
        """Of all its files, by name."""
        with _explaining(self.name, self.commit), disable_progress_bars():
            _list_files(self.name, self.commit)
        try:
            tree = huggingface_hub.get_cached_repo_tree(self.name, revision=self.commit)
        except errors.CachedRepoTreeNotFoundError:  # offline, with an older client's cache
            here = files_in(self.path)
            return {str(file.relative_to(self.path)): total_size([file]) for file in here}
        return {file.path: file.size for file in tree}

    def download(self, names: Sequence[str]) -> Path:
        missing = [name for name in names if not (self.path / name).exists()]
        if missing:
            sizes = self.sizes()
            transfers = [partial(self._download_file, name) for name in missing]
            run_transfers(transfers, sum(sizes[name] for name in missing))
        return self.path

    def downloaded_bytes(self) -> int:
        return total_size(files_in(self.path))

    def remove(self) -> None:
        """Files that another commit shares stay."""
        if not self.path.exists():
            return
        cache = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE)
        # A fork has the same commits, and is not ours to delete.
        ours = frozenset(repo for repo in cache.repos if repo.repo_path == self.path.parents[1])
        replace(cache, repos=ours).delete_revisions(self.commit).execute()

    def _download_file(self, name: str, advance: Advance) -> None:
        class Counter(tqdm):  # type: ignore[misc]
            def __init__(self, **settings: Any) -> None:
                super().__init__(disable=True)

            def update(self, n: float | None = 1) -> None:
                advance(int(n or 0))

        with _explaining(self.name, self.commit):
            huggingface_hub.hf_hub_download(
                self.name, name, revision=self.commit, tqdm_class=Counter
            )


def _list_files(name: str, revision: str | None) -> str:
    """Leave the repository's list of files in the cache, and return the commit."""
    folder = huggingface_hub.snapshot_download(
        name, revision=revision, allow_patterns="*config.json", ignore_patterns="*/*"
    )
    return Path(folder).name


@contextmanager
def _explaining(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on the hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r} on the hub"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on the hub (if it is private, set HF_TOKEN)"
    except (OSError, httpx2.HTTPError) as error:
        cause = first_line(error.__cause__ or error)
        problem = f"is not a folder, and could not be fetched from the hub: {cause}"
    else:
        return
    raise SetupError(f"{name!r} {problem}")
