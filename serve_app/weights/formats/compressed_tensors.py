"""compressed-tensors, as llm-compressor writes it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.arithmetic import ceil_div
from serve_app.errors import SetupError
from serve_app.weights.formats.base import (
    GroupQuantized,
    LinearWeight,
    QuantizationSettings,
    narrow_scales,
    unreadable,
)
from serve_app.weights.formats.float8 import checked_block, read_float8
from serve_app.weights.tensors import Tensors

_KINDS = {  # by `format`: the types and bits that it may have
    "pack-quantized": {("int", 4), ("int", 8)},
    "int-quantized": {("int", 8)},
    "float-quantized": {("float", 8)},
    "naive-quantized": {("int", 8), ("float", 8)},
}
_STRATEGIES = {"int": ("tensor", "channel", "group"), "float": ("tensor", "channel", "block")}


class Scheme(NamedTuple):
    """One of the settings' `config_groups`: how some modules are quantized."""

    targets: Sequence[str]  # class names, module names and patterns
    is_packed: bool
    is_float: bool
    bits: int
    symmetric: bool
    group_size: int | None
    is_reordered: bool
    block: Sequence[int] | None


class CompressedTensors:
    """A module is `weight_scale`, and its codes as `weight` or, in words, as `weight_packed`.

    Scales for activations and for the KV cache are not read: the kernels round those in their
    own, finer way.
    """

    def __init__(self, settings: QuantizationSettings) -> None:
        if settings.get("transform_config"):
            raise unreadable("its weights are compressed-tensors with transforms")
        try:
            sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
            if sparsity != "dense":
                raise unreadable(f"its weights are compressed-tensors in the format {sparsity}")
            groups = (settings.get("config_groups") or {}).values()
            layout = settings.get("format")
            self._schemes = [_scheme(group, layout) for group in groups if group.get("weights")]
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise SetupError(f"its quantization_config makes no sense: {error!r}") from None

    def modules(self, tensors: Tensors) -> set[str]:
        parts = (name.rpartition(".") for name in tensors)
        return {module for module, _, last in parts if last in ("weight_scale", "weight_packed")}

    def read(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> LinearWeight:
        scheme = self._scheme_of(module)
        stored = tensors[f"{module}.weight_scale"]
        if scheme.is_float:
            return read_float8(tensors, module, outputs, inputs, scheme.block)
        groups = _groups(tensors, module, inputs, scheme)
        shape = outputs, int(groups.max()) + 1
        scales = tensors.read(f"{module}.weight_scale", None if stored.size == 1 else shape)
        scales = narrow_scales(np.broadcast_to(scales, shape).T, module)
        zeros = _zero_points(tensors, module, shape, scheme).T

        def read_codes(some_outputs: slice) -> NDArray[Any]:
            if scheme.is_packed:
                words = outputs, ceil_div(inputs * scheme.bits, 32)
                return tensors.read(f"{module}.weight_packed", words, some_outputs, dtype="I32").T
            signed = tensors.read(f"{module}.weight", (outputs, inputs), some_outputs, dtype="I8")
            codes = np.pad(signed.view(np.uint8) ^ 128, ((0, 0), (0, -inputs % 4)))
            return codes.view(np.uint32).T

        return GroupQuantized(outputs, inputs, scheme.bits, scales, zeros, groups, read_codes)

    def _scheme_of(self, module: str) -> Scheme:
        """A module's name counts for more than a pattern, and that for more than its class."""
        matches = (
            lambda target: target == module,
            lambda target: target.startswith("re:") and re.match(target[3:], module),
            lambda target: target == "Linear" or len(self._schemes) == 1,
        )
        for is_match in matches:
            for scheme in self._schemes:
                if any(map(is_match, scheme.targets)):
                    return scheme
        raise SetupError(f"{module} is quantized, but is in none of config.json's config_groups")


def _scheme(group: Mapping[str, Any], default_layout: str) -> Scheme:
    weights = group["weights"]
    layout = group.get("format") or default_layout
    kind, bits, strategy = weights["type"], weights["num_bits"], weights["strategy"]
    if layout not in _KINDS:
        raise unreadable(f"its weights are compressed-tensors in the format {layout}")
    if (kind, bits) not in _KINDS[layout]:
        raise unreadable(f"its weights are compressed-tensors of {kind}{bits}, {layout}")
    symmetric = weights.get("symmetric", True)
    if strategy not in _STRATEGIES[kind] or (kind == "float" and not symmetric):
        how = f"{'' if symmetric else 'asymmetric '}{kind}{bits}"
        raise unreadable(f"its weights are compressed-tensors of {how} with a scale by {strategy}")
    for target in group["targets"]:
        if target.startswith("re:"):
            re.compile(target[3:])
    if strategy == "group" and weights["group_size"] < 1:
        raise unreadable(f"its weights are compressed-tensors in groups of {weights['group_size']}")
    return Scheme(
        targets=group["targets"],
        is_packed=layout == "pack-quantized",
        is_float=kind == "float",
        bits=bits,
        symmetric=symmetric,
        group_size=weights["group_size"] if strategy == "group" else None,
        is_reordered=weights.get("actorder") in ("group", "dynamic", True),
        block=checked_block(weights["block_structure"]) if strategy == "block" else None,
    )


def _groups(tensors: Tensors, module: str, inputs: int, scheme: Scheme) -> NDArray[np.int32]:
    in_order = np.arange(inputs, dtype=np.int32) // (scheme.group_size or inputs)
    if not scheme.is_reordered:
        return in_order
    groups = tensors.read(f"{module}.weight_g_idx", (inputs,)).astype(np.int32)
    if not np.array_equal(np.sort(groups), in_order):
        raise SetupError(f"{module}.weight_g_idx is no order of its groups; download it again")
    return groups


def _zero_points(
    tensors: Tensors, module: str, shape: tuple[int, int], scheme: Scheme
) -> NDArray[np.uint8]:
    """[outputs, groups]. Codes and zero points are both signed numbers, stored plus `middle`."""
    middle = 2 ** (scheme.bits - 1)
    if scheme.symmetric:
        return np.full(shape, middle, np.uint8)
    name = f"{module}.weight_zero_point"
    if tensors[name].dtype == "I8":  # not packed, and so still signed
        signed = tensors.read(name, None if tensors[name].size == 1 else shape)
        return np.asarray(np.broadcast_to(signed, shape).astype(np.int16) + middle, np.uint8)
    outputs, groups = shape
    words = tensors.read(name, (ceil_div(outputs * scheme.bits, 32), groups), dtype="I32")
    shifts = np.arange(0, 32, scheme.bits, dtype=np.uint32)[:, None]
    fields = words.view(np.uint32)[:, None] >> shifts & 2**scheme.bits - 1
    return np.asarray(fields.reshape(-1, groups)[:outputs], np.uint8)
