"""Reading a checkpoint's tensors as NumPy arrays, a piece at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from serve_app.errors import SetupError, first_line
from serve_app.weights.checkpoint import read_json


class Tensors:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in _weight_files(folder):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(name)
                    self._entries[name] = path, tuple(view.get_shape()), view.get_dtype()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def dtype(self, name: str) -> str:
        """As safetensors names it, such as BF16."""
        return self._entry(name)[2]

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> NDArray[Any]:
        """A tensor that must have `shape`, or some rows of it."""
        path, found, _ = self._entry(name)
        if found != shape:
            raise SetupError(
                f"{name} in {path} has shape {list(found)}, but config.json implies {list(shape)}"
            )
        # Opened for each read, since the pages of a mapped file count as ours until it is closed.
        with _opened(path) as file:
            tensor: NDArray[Any] = file.get_slice(name)[rows] if rows else file.get_tensor(name)
            return tensor

    def _entry(self, name: str) -> tuple[Path, tuple[int, ...], str]:
        if name not in self._entries:
            raise SetupError(f"the weights in {self.folder} lack {name}")
        return self._entries[name]


def _weight_files(folder: Path) -> list[Path]:
    index = read_json(folder / "model.safetensors.index.json", required=False)
    names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    return [folder / name for name in names]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except FileNotFoundError:
        raise SetupError(f"{path.parent} has no {path.name}") from None
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{path} is damaged ({first_line(error)}); download it again") from None
