"""A prompt's images, as the engine sees them: which tokens they fill, and a digest of each."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import RequestError
from serve_app.types import Job

Arrays: TypeAlias = Mapping[str, NDArray[Any]]  # what a processor makes of images


@dataclass(frozen=True, eq=False)
class Picture:
    """What a vision tower encodes at once: an image, or one tile of it."""

    arrays: Arrays
    digest: bytes
    positions: NDArray[np.intp]  # of the tokens that its vectors stand in for, ascending
    is_joint: bool  # its tokens see each other, later ones too, and so need one step

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def end(self) -> int:
        return int(self.positions[-1]) + 1


class ImageLayout(NamedTuple):
    """How a model's prompts hold images."""

    token: int  # the placeholder for each vector of the tower
    # From all arrays and the number of placeholders, to each picture's arrays and placeholders.
    split: Callable[[Arrays, int], Sequence[tuple[Arrays, int]]]
    joint_tokens: int = 0  # the most that a picture has, if they see each other

    def pictures(self, job: Job) -> list[Picture]:
        positions = np.flatnonzero(np.asarray(job.prompt) == self.token)
        parts = self.split(job.media, len(positions))
        counts = [count for _, count in parts]
        if sum(counts) != len(positions) or 0 in counts:
            problem = "The chat template did not write one place for each image in 'messages'."
            raise RequestError(problem, "messages")
        shares = np.split(positions, np.cumsum(counts[:-1], dtype=np.intp))
        return [
            Picture(arrays, _digest(arrays), own, is_joint=self.joint_tokens > 0)
            for (arrays, _), own in zip(parts, shares, strict=True)
        ]


def _digest(arrays: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.shape, array.dtype)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
