"""Where in a token's row of scratch each value of a forward pass is kept."""

from collections import defaultdict
from collections.abc import Hashable

from serve_app.backends.cpu.packing import part_starts
from serve_app.models.graph import Value


class Columns:
    """A register allocator for values, which reuses a few places so that they stay in the cache.

    A place is reused only by values of one shape from one kind of writer. So padding that nobody
    writes stays zero, and never holds another request's NaN.
    """

    def __init__(self) -> None:
        self.width = 0
        self._places: dict[Value, tuple[int, Hashable]] = {}
        self._free: dict[Hashable, list[int]] = defaultdict(list)

    def __getitem__(self, value: Value) -> int:
        return self._places[value][0]

    @property
    def live(self) -> list[Value]:
        """Oldest first."""
        return list(self._places)

    def allocate(self, value: Value, writer: Hashable) -> int:
        kind = writer, value.parts
        column = self._free[kind].pop() if self._free[kind] else self.reserve(value)
        self._places[value] = column, kind
        return column

    def reserve(self, value: Value) -> int:
        """A new place, which is never freed."""
        column = self.width
        self.width += part_starts(value.parts)[-1]
        return column

    def free(self, value: Value) -> None:
        column, kind = self._places.pop(value)
        self._free[kind].append(column)
