"""Which instructions the kernels may use. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` lower it."""

from dataclasses import dataclass
from typing import Literal

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target


@dataclass(frozen=True)
class InstructionSet:
    """What a processor offers the kernels, and the tile sizes that suit it."""

    name: str
    byte_product: Literal["vnni", "pairs", "sdot", "portable"]
    register_bits: int
    float_rows: int  # rows of a float tile whose sums fit in registers
    integer_rows: int  # the same for a quantized tile
    # For many rows, a second loop unpacks each block once for `wide_rows` of them, and multiplies
    # `wide_part` at a time. It is on where it was measured to gain.
    wide_rows: int = 0
    wide_part: int = 0
    prefetch_bytes: int = 2048  # how far ahead of their use the weights are asked for
    converts_float16: bool = True
    has_bfloat16: bool = False  # a product of two of them
    has_amx: bool = False


AMX = InstructionSet("amx", "vnni", 512, 12, 8, 12, 12, has_bfloat16=True, has_amx=True)
AVX512_BF16 = InstructionSet(
    "avx512-bf16", "vnni", 512, 12, 8, 16, 8, prefetch_bytes=4096, has_bfloat16=True
)
AVX512_VNNI = InstructionSet("avx512-vnni", "vnni", 512, 12, 8, 12, 12)
AVX512 = InstructionSet("avx512", "pairs", 512, 12, 8)
AVX_VNNI = InstructionSet("avx-vnni", "vnni", 256, 6, 4)
AVX2 = InstructionSet("avx2", "pairs", 256, 6, 4, 16, 4)
ARM_DOT = InstructionSet("arm-dot", "sdot", 128, 6, 4)
PORTABLE = InstructionSet("portable", "portable", 128, 3, 2, converts_float16=False)


def choose(triple: str, cpu: str, features: str) -> InstructionSet:
    """The best set for a target, described as LLVM does."""
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        # LLVM lists no features on macOS, where every processor has the dot product.
        return ARM_DOT if "dotprod" in has or cpu.startswith("apple") else PORTABLE
    if {"avx512f", "avx512bw", "avx512vnni", "avx512bf16"} <= has:
        return AMX if {"amx-int8", "amx-bf16"} <= has else AVX512_BF16
    if {"avx512f", "avx512bw"} <= has:
        return AVX512_VNNI if "avx512vnni" in has else AVX512
    if {"avx2", "fma", "f16c"} <= has:
        return AVX_VNNI if "avxvnni" in has else AVX2
    return PORTABLE


def _add_arm_dot_product() -> None:
    """On Linux, LLVM never lists it among the host's features. NumPy asks the system."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    found = [*extensions.get("baseline", ()), *extensions.get("found", ())]
    if "ASIMDDP" in found and numba.config.CPU_FEATURES is None:
        numba.config.CPU_FEATURES = f"{get_host_cpu_features()},+dotprod".lstrip(",")


_add_arm_dot_product()  # before Numba fixes its target, which the next line makes it do
HOST = choose(*cpu_target.target_context.codegen().magic_tuple())
