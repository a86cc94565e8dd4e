"""What a backend asks of stored weights."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from serve_app.weights.formats.base import LinearWeight


class Checkpoint(Protocol):
    """A model's settings and weights under transformers' names, whatever files hold them.

    Reading raises SetupError for a tensor that is missing, damaged or of another shape.
    """

    @property
    def path(self) -> Path: ...

    @property
    def files(self) -> Sequence[Path]:
        """All on which the weights depend."""
        ...

    @property
    def config(self) -> Mapping[str, Any]:
        """As in config.json."""
        ...

    @property
    def tensor_names(self) -> Collection[str]: ...

    @property
    def quantized_modules(self) -> Collection[str]: ...

    def has_module(self, module: str) -> bool: ...

    def tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A whole tensor, in the type that it is stored in."""
        ...

    def linear(self, module: str, outputs: int, inputs: int) -> LinearWeight:
        """A linear module or an embedding, with its bias if it has one."""
        ...
