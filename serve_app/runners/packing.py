"""Turning a checkpoint's linear layers into the kernels' matrices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import SetupError, UnsupportedError
from serve_app.kernels.cpu.dot import BLOCK
from serve_app.kernels.cpu.emit import LANES
from serve_app.kernels.cpu.matrix import FLOAT_TYPES, Format, Matrix, padded
from serve_app.kernels.cpu.memory import Arena
from serve_app.kernels.cpu.repack import repack
from serve_app.runners.source import Source
from serve_app.weights.gptq import GptqLayer

_PIECE = 1 << 20  # numbers read at once, which bounds the memory that loading needs
_FORMATS = {dtype: format for format, dtype in FLOAT_TYPES.items()}

Parts = Mapping[str, int]  # modules that read the same input, with their row counts


class Packer:
    def __init__(self, source: Source) -> None:
        self._source, self._tensors = source, source.tensors
        # Weights that go on to a GPU must not stay behind in a shared arena.
        self._shared = Arena() if source.config.compute_device == "cpu" else None

    def load(self, parts: Parts, inputs: int, outer: bool = False) -> Matrix:
        """Stack modules, each from a multiple of 32 rows on. `outer` is an embedding or a head."""
        packed = {f"{name}.qweight" in self._tensors for name in parts}
        if len(packed) > 1:
            raise UnsupportedError(f"only some of {', '.join(parts)} are quantized")
        matrix = self._gptq(parts, inputs) if packed.pop() else self._floats(parts, inputs, outer)
        for name, offset in offsets(parts).items():
            if f"{name}.bias" in self._tensors:
                bias = self._tensors.read(f"{name}.bias", (parts[name],))
                matrix.bias[offset : offset + len(bias)] = bias
        return matrix

    def pack(self, values: NDArray[Any], outer: bool = False) -> Matrix:
        """A matrix from weights that are in memory."""
        rows, inputs = values.shape
        matrix = Matrix(rows, inputs, self._format({values.dtype}, outer), self._arena())
        for piece in pieces(rows, inputs):
            matrix.fill(piece.start, values[piece], self._source.team)
        return matrix

    def _arena(self) -> Arena:
        return self._shared or Arena()

    def _format(self, stored: set[np.dtype[Any]], outer: bool) -> Format:
        config = self._source.config
        # Four bits in an embedding or a head would cost more quality than they gain speed.
        if outer and self._source.quantized:
            return Format.INT8
        if config.quantize != "none":
            return Format[config.quantize.upper()]
        if config.dtype != "auto":
            return Format[config.dtype.upper()]
        return _FORMATS[stored.pop()] if len(stored) == 1 else Format.FLOAT32

    def _floats(self, parts: Parts, inputs: int, outer: bool) -> Matrix:
        stored = set()
        for name in parts:
            if (dtype := self._tensors[f"{name}.weight"].float_type) is None:
                raise SetupError(f"{name} is not stored as float32, float16, bfloat16 or GPTQ")
            stored.add(dtype)
        matrix = Matrix(stacked_rows(parts), inputs, self._format(stored, outer), self._arena())
        for name, offset in offsets(parts).items():
            for piece in pieces(parts[name], inputs):
                values = self._tensors.read(f"{name}.weight", (parts[name], inputs), piece)
                matrix.fill(offset + piece.start, values, self._source.team)
        return matrix

    def _gptq(self, parts: Parts, inputs: int) -> Matrix:
        assert self._source.gptq
        layers = {
            name: GptqLayer.read(self._tensors, name, self._source.gptq, rows, inputs)
            for name, rows in parts.items()
        }
        first = next(iter(layers.values()))
        for layer in layers.values():
            if (layer.bits == 8) != (first.bits == 8) or not np.array_equal(
                layer.groups, first.groups
            ):
                raise UnsupportedError(f"{', '.join(parts)} differ in their bits or groups")
        sources, block_groups = _arrange(first.groups)
        # Padding repeats the input before it, which leaves its block's activation scale alone.
        order = sources[np.maximum.accumulate(np.where(sources < 0, 0, np.arange(len(sources))))]
        in_order = np.array_equal(sources, np.arange(inputs))
        span = _blocks_per_scale(block_groups)
        format = Format.INT8 if first.bits == 8 else Format.INT4
        matrix = Matrix(
            stacked_rows(parts),
            inputs,
            format,
            self._arena(),
            span * BLOCK,
            None if in_order else order,
        )
        for name, offset in offsets(parts).items():
            layer, shape = layers[name], (-(-inputs * layers[name].bits // 32), parts[name])
            for piece in pieces(parts[name], inputs // 8):
                words = _pad(self._tensors.read(f"{name}.qweight", shape, (slice(None), piece)))
                zeros = _pad(layer.zeros[block_groups, piece])
                place = slice(
                    (offset + piece.start) // LANES, (offset + padded(piece.stop)) // LANES
                )
                tiles = matrix.weights[place]
                self._source.team.run(
                    repack, words.view(np.uint32), layer.bits, sources, zeros, tiles
                )
                scales = _pad(layer.scales[block_groups[::span], piece])
                for field, values in (("scale", scales), ("zero", zeros[::span])):
                    matrix.groups[field][place] = values.reshape(len(values), -1, LANES).swapaxes(
                        0, 1
                    )
        return matrix


def offsets(parts: Parts) -> dict[str, int]:
    """The row at which each part starts."""
    starts = np.cumsum([0, *map(padded, parts.values())]).tolist()
    return dict(zip(parts, starts, strict=False))


def stacked_rows(parts: Parts) -> int:
    return sum(map(padded, parts.values()))


def pieces(rows: int, columns: int) -> list[slice]:
    step = padded(max(1, _PIECE // columns))
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def _pad(array: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(np.pad(array, ((0, 0), (0, -array.shape[1] % BLOCK))))


def _arrange(groups: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Sort inputs by group, and pad each group with -1 to whole blocks. Also each block's group."""
    sizes = np.bincount(groups)
    blocks = -(-sizes // BLOCK)
    ordered = np.argsort(groups, kind="stable")
    padding = blocks * BLOCK - sizes
    sources = np.full(blocks.sum() * BLOCK, -1, np.int32)
    sources[np.arange(len(groups)) + (np.cumsum(padding) - padding)[groups[ordered]]] = ordered
    return sources, np.repeat(np.arange(len(sizes)), blocks)


def _blocks_per_scale(block_groups: NDArray[np.intp]) -> int:
    """The largest power of two at whose multiples alone the group changes."""
    changes = np.flatnonzero(np.diff(block_groups)) + 1
    common = int(np.gcd.reduce(changes)) or 1 << (len(block_groups) - 1).bit_length()
    return common & -common
