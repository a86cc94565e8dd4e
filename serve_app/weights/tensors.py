"""Reading a checkpoint's tensors as NumPy arrays, a piece at a time."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from serve_app.errors import SetupError, first_line
from serve_app.weights.checkpoint import read_json

_SUFFIXES = (".safetensors", ".bin", ".pt")
_USUAL_NAMES = ("model", "pytorch_model")
_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    float_type: np.dtype[Any] | None  # None for integers, and floats that no kernel reads


class Tensors:
    def __init__(self, folder: Path, base_name: str | None = None) -> None:
        self.folder, self.files = folder, _weight_files(folder, base_name)
        self._entries: dict[str, Entry] = {}
        self._unpickled: dict[str, NDArray[Any]] = {}
        for path in self.files:
            if path.suffix == ".safetensors":
                self._index_safetensors(path)
            else:
                self._index_pickle(path)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            raise SetupError(f"the weights in {self.folder} lack {name}")
        return self._entries[name]

    @property
    def float_count(self) -> int:
        return sum(
            math.prod(entry.shape)
            for entry in self._entries.values()
            if entry.float_type is not None
        )

    @property
    def float_bytes(self) -> int:
        entries = self._entries.values()
        return sum(
            math.prod(e.shape) * e.float_type.itemsize for e in entries if e.float_type is not None
        )

    def read(
        self, name: str, shape: tuple[int, ...] | None = None, part: Any = None
    ) -> NDArray[Any]:
        """A tensor, which must have `shape`; or the `part` of it that some slices name."""
        path, found, _ = self[name]
        if shape is not None and found != shape:
            raise SetupError(
                f"{name} in {path} has shape {list(found)}, but config.json implies {list(shape)}"
            )
        if name in self._unpickled:
            return np.array(self._unpickled[name][part or ()])
        # Opened for each read, since the pages of a mapped file count as ours until it is closed.
        with _opened(path) as file:
            tensor: NDArray[Any] = file.get_slice(name)[part] if part else file.get_tensor(name)
            return tensor

    def _index_safetensors(self, path: Path) -> None:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                view = file.get_slice(name)
                kind = _FLOATS.get(view.get_dtype())
                self._entries[name] = Entry(path, tuple(view.get_shape()), kind and np.dtype(kind))

    def _index_pickle(self, path: Path) -> None:
        import torch

        from serve_app.weights.arrays import to_numpy

        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            arrays = {name: to_numpy(tensor) for name, tensor in state.items()}
        except Exception:  # torch raises many kinds, and advises loading unsafely
            problem = "is missing, damaged or holds more than tensors; download it again"
            raise SetupError(f"{path} {problem}") from None
        for name, array in arrays.items():
            kind = array.dtype if array.dtype in _FLOATS.values() else None
            self._entries[name], self._unpickled[name] = Entry(path, array.shape, kind), array


def _weight_files(folder: Path, base_name: str | None) -> list[Path]:
    """The named files, else the usual ones, else the only one. Safetensors come before pickles."""
    for suffix in _SUFFIXES:
        indexes = sorted(folder.glob(f"*{suffix}.index.json"))
        singles = sorted(path for path in folder.glob(f"*{suffix}") if "-of-" not in path.name)
        if not any(folder.glob(f"*{suffix}")):
            continue
        found = {path.name.partition(suffix)[0]: path for path in [*indexes, *singles]}
        for stray in ("training_args", "optimizer", "consolidated"):
            found.pop(stray, None)
        named = [found[name] for name in (base_name, *_USUAL_NAMES) if name in found]
        if not named and len(found) > 1:
            named = [path for name, path in found.items() if name.startswith("gptq_model")]
            if len(named) != 1:
                raise SetupError(
                    f"{folder} has several sets of weights ({', '.join(found)}); keep one"
                )
        for path in named or found.values():
            if path.suffix != ".json":
                return [path]
            return [
                folder / name for name in sorted({*read_json(path).get("weight_map", {}).values()})
            ]
    raise SetupError(f"{folder} has no model.safetensors, nor other weights")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except FileNotFoundError:
        raise SetupError(f"{path.parent} has no {path.name}; download it again") from None
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{path} is damaged ({first_line(error)}); download it again") from None
