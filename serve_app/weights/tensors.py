"""Reading a checkpoint's tensors as NumPy arrays, a piece at a time."""

import json
import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from serve_app.errors import SetupError, first_line
from serve_app.weights.files import read_json

_SUFFIXES = (".safetensors", ".bin", ".pt")
_USUAL_NAMES = ("model", "pytorch_model")
_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_NUMBERS: dict[str, Any] = {  # by safetensors' names
    **_FLOATS,
    **{f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    "F64": np.float64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "BOOL": np.bool_,
}


class Header(NamedTuple):
    """What is known of a tensor without reading it."""

    shape: tuple[int, ...]
    bits: float  # of each number
    float_type: np.dtype[Any] | None  # None for integers, and floats that need scales
    dtype: str = ""  # as safetensors names it

    @classmethod
    def of_safetensors(cls, shape: Sequence[int], dtype: str) -> Self:
        width = re.search(r"\d+", dtype)  # all types but BOOL have it in their name
        float_type = np.dtype(_FLOATS[dtype]) if dtype in _FLOATS else None
        return cls(tuple(shape), int(width[0]) if width else 8, float_type, dtype)

    @classmethod
    def of_array(cls, array: NDArray[Any]) -> Self:
        floats = (name for name, kind in _FLOATS.items() if array.dtype == kind)
        other = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        return cls.of_safetensors(array.shape, next(floats, other))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def has_packed_weights(headers: Mapping[str, Header]) -> bool:
    """Masks and tables of position ids are integers too, but have a single row."""
    return any(
        h.float_type is None and len(h.shape) > 1 and h.shape[0] > 1 for h in headers.values()
    )


class Tensors:
    """The tensors of a folder's weight files, by name."""

    def __init__(self, folder: Path, base_name: str | None = None) -> None:
        self.folder = folder
        self._base_name = base_name
        self.files = _weight_files(folder, base_name)
        self.headers: dict[str, Header] = {}
        self._paths: dict[str, Path] = {}
        self._offsets: dict[str, int] = {}
        self._unpickled: dict[str, NDArray[Any]] = {}
        for path in self.files:
            is_safetensors = path.suffix == ".safetensors"
            headers = _safetensors_headers(path) if is_safetensors else self._unpickle(path)
            self.headers |= headers
            self._paths |= dict.fromkeys(headers, path)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the files itself, and is sent no copy of unpickled weights."""
        return Tensors, (self.folder, self._base_name)

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def __iter__(self) -> Iterator[str]:
        return iter(self.headers)

    def __getitem__(self, name: str) -> Header:
        if name not in self.headers:
            raise SetupError(f"the weights in {self.folder} lack {name}")
        return self.headers[name]

    def read(
        self,
        name: str,
        shape: tuple[int, ...] | None = None,
        part: Any = None,
        dtype: str | None = None,
    ) -> NDArray[Any]:
        """A tensor of this `shape` and `dtype`; or the `part` of it that some slices name."""
        found, _, _, stored = self[name]
        path = self._paths[name]
        # FP8 means nothing without its scales, so only a reader that expects it gets it.
        if stored != dtype and (dtype or stored.startswith(("F8", "F6", "F4"))):
            raise SetupError(f"{name} in {path} is stored as {stored}, which its format is not")
        if shape is not None and found != shape:
            raise SetupError(
                f"{name} in {path} has shape {list(found)}, but config.json implies {list(shape)}"
            )
        if name in self._unpickled:
            return np.array(self._unpickled[name][part or ()])
        if stored not in _NUMBERS:
            raise SetupError(f"{name} in {path} is stored as {stored}, which Tokenray cannot read")
        # safetensors would parse the whole header again, and a model with experts has a long one.
        # Mapped for each read, since a mapped file's pages count as ours until it is closed.
        mapped = np.memmap(path, _NUMBERS[stored], "r", self._offset(name), found)
        return np.array(mapped[part or ()])

    def _offset(self, name: str) -> int:
        """In a file whose header safetensors has checked."""
        if name not in self._offsets:
            with self._paths[name].open("rb") as file:
                entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                entries.pop("__metadata__", None)
                start = file.tell()
            self._offsets |= {key: start + at["data_offsets"][0] for key, at in entries.items()}
        return self._offsets[name]

    def _unpickle(self, path: Path) -> dict[str, Header]:
        import torch

        from serve_app.weights.arrays import to_numpy

        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            arrays = {name: to_numpy(tensor) for name, tensor in state.items()}
        except Exception:  # torch raises many kinds, and advises loading unsafely
            problem = "is missing, damaged or holds more than tensors; download it again"
            raise SetupError(f"{path} {problem}") from None
        self._unpickled |= arrays
        return {name: Header.of_array(array) for name, array in arrays.items()}


def _safetensors_headers(path: Path) -> dict[str, Header]:
    with _opened(path) as file:
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return {
            name: Header.of_safetensors(view.get_shape(), view.get_dtype())
            for name, view in views.items()
        }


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
