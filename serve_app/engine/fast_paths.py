"""Which tuned code a loaded model runs, and why it goes without the rest."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from serve_app.errors import first_line

logger = logging.getLogger(__name__)

ON = "on"


class FastPaths(dict[str, str]):
    """Each fast path's state by its name: "on", or "off: " and the reason."""

    def turn_on(self, name: str) -> None:
        self[name] = ON

    def turn_off(self, name: str, reason: str) -> None:
        self[name] = f"off: {reason}"

    def is_on(self, name: str) -> bool:
        return self.get(name) == ON

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """The path is on if the block runs to its end. Else the error is its reason, and stops."""
        try:
            yield
        except Exception as error:  # a mismatch, or anything from Triton's compiler or the driver
            reason = f"{type(error).__name__}: {first_line(error)}"
            logger.warning("Using the slower reference in place of %s: %s", name, reason)
            self.turn_off(name, reason)
        else:
            self.turn_on(name)
