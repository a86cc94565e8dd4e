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
    grid: tuple[int, int] | None = None  # the rows and columns of its tokens, if RoPE follows those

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
    grid: Callable[[Arrays], tuple[int, int]] | None = None

    def pictures(self, job: Job) -> list[Picture]:
        positions = np.flatnonzero(np.asarray(job.prompt) == self.token)
        parts = self.split(job.media, len(positions))
        counts = [count for _, count in parts]
        if sum(counts) != len(positions) or 0 in counts:
            problem = "The chat template did not write one place for each image in 'messages'."
            raise RequestError(problem, "messages")
        is_joint = self.joint_tokens > 0
        if is_joint and max(counts) > self.joint_tokens:  # a step has room for no more
            problem = f"An image in 'messages' takes more than {self.joint_tokens} tokens."
            raise RequestError(problem, "messages")
        shares = np.split(positions, np.cumsum(counts[:-1], dtype=np.intp))
        return [
            Picture(
                arrays, _digest(arrays), own, is_joint, self.grid(arrays) if self.grid else None
            )
            for (arrays, _), own in zip(parts, shares, strict=True)
        ]


def grid_positions(pictures: Sequence[Picture], positions: NDArray[np.int32]) -> NDArray[np.int32]:
    """[positions, 3]: M-RoPE's time, row and column, which for text are one number.

    A picture takes as many of those as its longer side has tokens.
    """
    result = np.repeat(positions[:, None], 3, 1)
    saved = 0
    for picture in pictures:
        if not picture.grid:
            continue
        inside = (positions >= picture.start) & (positions < picture.end)
        row, column = np.divmod(positions[inside] - picture.start, picture.grid[1])
        result[inside] = picture.start - saved + np.stack([0 * row, row, column], 1)
        saving = len(picture.positions) - max(picture.grid)
        result[positions >= picture.end] -= saving
        saved += saving
    return result


def _digest(arrays: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.shape, array.dtype)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
