"""A header's keys, read with their types checked."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from serve_app.errors import SetupError

Kind = TypeVar("Kind")

_NAMES = {
    int: "a whole number from 0",
    float: "a number",
    bool: "true or false",
    str: "a text",
    list: "a list of texts",
    np.ndarray: "a list of numbers",
}


class Metadata:
    """The keys that start with a prefix."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self._values, f"{self._prefix}{prefix}.")

    @property
    def names(self) -> set[str]:
        own = (key for key in self._values if key.startswith(self._prefix))
        return {key.removeprefix(self._prefix) for key in own}

    def get(self, key: str, kind: type[Kind]) -> Kind | None:
        value: Any = self._values.get(self._prefix + key)
        if value is None:
            return None
        if kind is int and isinstance(value, np.ndarray) and len(np.unique(value)) == 1:
            value = value[0].item()  # stated for each layer, and the same in all
        if kind is float and type(value) in (int, float) and math.isfinite(value):
            # The shortest decimal of a float32 is what the converter was given.
            with np.errstate(over="ignore"):
                value = float(str(np.float32(value)))
        is_senseless = type(value) in (int, float) and not math.isfinite(value)
        is_senseless |= isinstance(value, int) and value < 0
        if is_senseless or type(value) is not kind:
            raise SetupError(f"its GGUF key {self._prefix + key!r} is not {_NAMES[kind]}")
        return value

    def need(self, key: str, kind: type[Kind]) -> Kind:
        value = self.get(key, kind)
        if value is None:
            raise SetupError(f"its GGUF header lacks {self._prefix + key!r}")
        return value

    def for_each_layer(self, key: str, layers: int) -> list[int]:
        if not isinstance(self._values.get(self._prefix + key), np.ndarray):
            return [self.size(key)] * layers
        values = self.need(key, np.ndarray)
        if len(values) != layers or values.dtype.kind not in "biu":
            raise SetupError(f"its GGUF key {self._prefix + key!r} is not {layers} whole numbers")
        return [int(value) for value in values]

    def size(self, key: str) -> int:
        if not (value := self.need(key, int)):
            raise SetupError(f"its GGUF key {self._prefix + key!r} is 0")
        return value
