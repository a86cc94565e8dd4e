"""Every processor's byte product, on whatever processor runs the tests.

Each is compiled for its own target, and run here with its special instructions replaced by what
Intel's and Arm's manuals say they do.
"""

import ctypes
import platform
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding, ir
from ml_dtypes import float4_e2m1fn

from serve_app.kernels.cpu import dot, isa
from serve_app.kernels.cpu.emit import I32, POINTER, Emitter, constant
from serve_app.kernels.cpu.number_types import pack_codes

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
VNNI = f"{AVX2},+avx512f,+avx512bw,+avx512vnni"
TARGETS = [
    (isa.AVX512_VNNI, X86, VNNI, r"vpdpbusd.*zmm"),
    (isa.AVX512, X86, f"{AVX2},+avx512f,+avx512bw,-avx512vnni", r"vpmaddubsw.*zmm"),
    (isa.AVX_VNNI, X86, f"{AVX2},+avxvnni", r"vpdpbusd.*ymm"),
    (isa.AVX2, X86, AVX2, r"vpmaddubsw.*ymm"),
    (isa.ARM_DOT, ARM, "+neon,+dotprod", r"sdot\s+v"),
    (isa.PORTABLE, ARM, "+neon", r"mul\s+v"),
    (isa.PORTABLE, X86, "+sse2", r"pmullw"),
]


def test_bfloat16_and_amx_are_found():
    assert isa.choose(X86, "generic", f"{VNNI},+avx512bf16,-amx-int8") == isa.AVX512_BF16
    assert isa.choose(X86, "generic", f"{VNNI},+avx512bf16,+amx-int8,+amx-bf16") == isa.AMX


@pytest.mark.skipif(platform.machine() != "aarch64", reason="for Arm Linux: see `make test-arm`")
def test_arm_uses_the_dot_product_that_linux_reports():
    has_it = "asimddp" in Path("/proc/cpuinfo").read_text().split()
    assert isa.HOST.name == ("arm-dot" if has_it else "portable")


class Emulator(Emitter):
    def call(self, name, result, *args):
        b = self.ir
        if "vpdpbusd" in name:
            codes, signed = (
                b.bitcast(a, ir.VectorType(ir.IntType(8), a.type.count * 4)) for a in args[1:]
            )
            return b.add(args[0], self._sums(b.zext, codes, signed, 4))
        if "pshuf" in name:
            table, indices = args
            looked_up = result(None)
            for index in range(16):  # within each 16 bytes
                entries = self.pick(table, [i // 16 * 16 + index for i in range(result.count)])
                is_asked = b.icmp_unsigned("==", indices, constant(indices.type, index))
                looked_up = b.select(is_asked, entries, looked_up)
            return looked_up
        if "sdot" in name:
            return b.add(args[0], self._sums(b.sext, *args[1:], 4))
        if "ub" in name:
            sums = self._sums(b.zext, *args, 2)
            for comparison, limit in ((">", 32767), ("<", -32768)):
                bound = constant(sums.type, limit)
                sums = b.select(b.icmp_signed(comparison, sums, bound), bound, sums)
            return b.trunc(sums, result)
        return self._sums(b.sext, *args, 2)

    def _sums(self, extend, first, second, size):
        wide = ir.VectorType(I32, first.type.count)
        products = self.ir.mul(extend(first, wide), self.ir.sext(second, wide))
        total = self.pick(products, range(0, wide.count, size))
        for i in range(1, size):
            total = self.ir.add(total, self.pick(products, range(i, wide.count, size)))
        return total


def module_for(emitter, instruction_set, bits):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER] * 3), "product")
    e = emitter(ir.IRBuilder(function.append_basic_block()), instruction_set)
    codes, row, out = function.args
    kind = dot.Codes(4, is_fp4=True) if bits == "fp4" else dot.Codes(bits)
    e.store(dot.block_products(e, kind, dot.unpacked_lines(e, kind, codes), [row])[0], out)
    e.ir.ret_void()
    return binding.parse_assembly(str(module)), dot.code_shift(e, bits)


@pytest.mark.parametrize("bits", [4, 5, 6, 8, "fp4"])
@pytest.mark.parametrize(("instruction_set", "triple", "features", "instruction"), TARGETS)
def test_compiles_to_its_instruction(instruction_set, triple, features, instruction, bits):
    assert isa.choose(triple, "generic", features) == instruction_set
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features)
    assert re.search(
        instruction, machine.emit_assembly(module_for(Emitter, instruction_set, bits)[0])
    )


@cache
def emulated(instruction_set, bits):
    module, shift = module_for(Emulator, instruction_set, bits)
    machine = binding.Target.from_default_triple().create_target_machine(opt=0)  # quicker
    return binding.create_mcjit_compiler(module, machine), shift


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize("bits", [4, 5, 6, 8, "fp4"])
@pytest.mark.parametrize(
    "instruction_set", dict.fromkeys(t[0] for t in TARGETS), ids=lambda s: s.name
)
def test_products_are_exact(instruction_set, bits, extreme, monkeypatch):
    monkeypatch.setattr(dot, "_pinned", lambda e, vector: vector)  # it names a register
    compiled, shift = emulated(instruction_set, bits)
    product = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(
        compiled.get_function_address("product")
    )

    rng = np.random.default_rng(0)
    levels = np.arange(256) - shift
    if bits == "fp4":
        bits, levels = 4, 12 + 2 * np.arange(16, dtype=np.uint8).view(float4_e2m1fn).astype(float)
    in_shorts = dot.sums_in_shorts(instruction_set, bits)
    limit = 31 if in_shorts else 127
    codes, x = rng.integers(0, 2**bits, (32, 16)), rng.integers(-limit, limit + 1, 32)
    if extreme:
        codes[:], x[:] = levels[: 2**bits].argmax(), limit
    words = pack_codes(codes.T.astype(np.uint8), bits).T
    ordered = x.reshape(4, 4, 2).transpose(0, 2, 1) if bits < 8 else x
    starts = -128 * x.reshape(2, 4, 2, 2).sum((1, 3))
    multipliers = np.array([[127, 1], [40, 93]])
    shorts = np.array([starts, multipliers], np.int16)
    row = ordered.astype(np.int8).tobytes() + bytes(8) + shorts.tobytes()
    if in_shorts:
        x = (x.reshape(2, 4, 2, 2) * multipliers.reshape(2, 1, 2, 1)).ravel()
    out = np.zeros(16, np.int32)
    product(words.astype(np.uint32).tobytes(), row, out.ctypes.data)
    assert out.tolist() == (x @ levels[codes]).tolist()
