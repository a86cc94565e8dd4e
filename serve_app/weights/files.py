"""Where a model's files are: a folder, or one revision on the Hugging Face hub."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from serve_app.errors import SetupError, first_line

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.spm", "*.tiktoken", "*.py"]
_MODULE_FOLDERS = "[0-9]_*/*"  # sentence-transformers', such as 2_Dense
_OTHER_FOLDERS = ["[!0-9]*/*", "?[!_]*/*"]
_OTHER_FORMATS = [*_OTHER_FOLDERS, "consolidated*", "training_args*", "optimizer*"]


@dataclass(frozen=True)
class ModelFiles:
    """The address of a model, a tokenizer or an adapter, from which any node can fetch it."""

    source: str  # an absolute folder, or a hub name
    commit: str | None = None  # on the hub. Fixed once, so that all replicas hold the same weights

    @classmethod
    def locate(cls, source: str, revision: str | None = None) -> Self:
        folder = Path(source).expanduser()
        if folder.is_dir():
            if revision:
                raise SetupError(f"{source!r} is a folder, which has no revision {revision!r}")
            return cls(str(folder.resolve()))
        if folder.exists():
            raise SetupError(f"{source!r} is a file; name the folder that holds it")
        if source.startswith(("/", ".", "~")):
            raise SetupError(f"there is no folder {source!r}")
        return cls(source, _download(source, revision, _SMALL_FILES).name)

    def folder(self) -> Path:
        """A local folder with everything but, perhaps, the weights."""
        return self._fetch(_SMALL_FILES)

    def weights_folder(self, progress: bool = False) -> Path:
        folder = self._fetch([*_SMALL_FILES, "*.safetensors", _MODULE_FOLDERS], progress)
        if any(folder.glob("*.safetensors")):
            return folder
        return self._fetch(["*.bin", "*.pt"], progress)

    def _fetch(self, patterns: list[str], progress: bool = False) -> Path:
        if self.commit is None:
            return Path(self.source)
        return _download(self.source, self.commit, patterns, progress)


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


def _download(name: str, revision: str | None, patterns: list[str], progress: bool = False) -> Path:
    try:
        with nullcontext() if progress else disable_progress_bars():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS
            )
    except hub_errors.GatedRepoError:
        problem = "is gated: accept its terms on the hub, and set HF_TOKEN"
    except hub_errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r} on the hub"
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        problem = "is neither a folder nor a model on the hub (if it is private, set HF_TOKEN)"
    except (OSError, hub_errors.HfHubHTTPError) as error:
        cause = first_line(error.__cause__ or error)
        problem = f"is not a folder, and could not be fetched from the hub: {cause}"
    else:
        return Path(folder)
    raise SetupError(f"{name!r} {problem}")
