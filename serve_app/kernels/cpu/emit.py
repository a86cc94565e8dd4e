"""Writing LLVM IR on vectors of 16 lanes, which LLVM splits to fit the host's registers."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from serve_app.kernels.cpu.isa import HOST, InstructionSet

Value: TypeAlias = Any  # an LLVM value or type

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
POINTER = ir.PointerType()
FLOATS, INTS, HALVES = (ir.VectorType(kind, LANES) for kind in (F32, I32, I16))
BYTES = ir.VectorType(I8, 4 * LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)


def constant(kind: Value, value: float) -> Value:
    return kind([value] * kind.count)


class Emitter:
    """An IRBuilder (`ir`), with the vector operations that it lacks."""

    def __init__(self, builder: Value, isa: InstructionSet = HOST) -> None:
        self.ir = builder
        self.isa = isa

    def call(self, name: str, result: Value, *args: Value) -> Value:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), args)

    def at(self, base: Value, offset: Value | int = 0, scale: Value | int = 1) -> Value:
        """The pointer `offset * scale` bytes past `base`, a pointer or an integer address."""
        if base.type == I64:
            base = self.ir.inttoptr(base, POINTER)
        offset, scale = (I64(n) if isinstance(n, int) else n for n in (offset, scale))
        return self.ir.gep(base, [self.ir.mul(offset, scale)], source_etype=I8)

    def load(self, kind: Value, pointer: Value) -> Value:
        return self.ir.load(pointer, align=1, typ=kind)

    def store(self, value: Value, pointer: Value) -> None:
        self.ir.store(value, pointer, align=1)

    def prefetch(self, pointer: Value, to_write: bool = False) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(int(to_write)), I32(3), I32(1))

    def splat(self, scalar: Value) -> Value:
        first = self.ir.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
        return self.pick(first, [0] * LANES)

    def pick(self, vector: Value, lanes: Sequence[int], second: Value = None) -> Value:
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.ir.shuffle_vector(vector, vector if second is None else second, mask)

    def split(self, vector: Value, parts: int) -> list[Value]:
        size = vector.type.count // parts
        return [self.pick(vector, range(i * size, (i + 1) * size)) for i in range(parts)]

    def join(self, parts: list[Value]) -> Value:
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [self.pick(a, both, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.call("llvm.fmuladd.v16f32", FLOATS, a, b, c)

    def load_float32(self, pointer: Value) -> Value:
        return self.load(FLOATS, pointer)

    def load_bfloat16(self, pointer: Value) -> Value:
        bits = self.ir.zext(self.load(HALVES, pointer), INTS)
        return self.ir.bitcast(self.ir.shl(bits, constant(INTS, 16)), FLOATS)

    def load_float16(self, pointer: Value) -> Value:
        return self.widen_float16(self.load(HALVES, pointer))

    def widen_float16(self, halves: Value) -> Value:
        b = self.ir
        if self.isa.converts_float16:
            return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        # Move sign, exponent and fraction into place; the product corrects the exponent's bias.
        bits = b.shl(b.sext(halves, INTS), constant(INTS, 13))
        bits = b.and_(bits, constant(INTS, 0x8FFFE000))
        return b.fmul(b.bitcast(bits, FLOATS), constant(FLOATS, 2.0**112))

    @contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        with cgutils.for_range(self.ir, count) as loop:
            yield loop.index

    def variable(self, initial: Value) -> Value:
        return cgutils.alloca_once_value(self.ir, initial)

    def align_stack(self) -> None:
        """Keep spilled vectors from straddling cache lines, which costs a quarter of the speed."""
        slot = cgutils.alloca_once(self.ir, I8)
        slot.align = 64
        self.ir.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], True)

    def each_case(self, value: Value, cases: range) -> Iterator[int]:
        """Emit the caller's loop body once for each case, and branch to the one `value` names."""
        end = self.ir.append_basic_block()
        switch = self.ir.switch(value, end)
        for case in cases:
            block = self.ir.append_basic_block()
            switch.add_case(I64(case), block)
            self.ir.position_at_end(block)
            yield case
            self.ir.branch(end)
        self.ir.position_at_end(end)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make `emit(emitter, *values)` callable from compiled code, with these Numba types.

    A parameter of type `types.Array` takes any array and arrives as the address of its data.
    """

    def decorate(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Value, signature: Any, args: list[Value]) -> Value:
            values = [
                builder.ptrtoint(context.make_array(kind)(context, builder, arg).data, I64)
                if isinstance(kind, types.Array)
                else arg
                for kind, arg in zip(signature.args, args, strict=True)
            ]
            return emit(Emitter(builder), *values)

        def resolve(_context: Any, *given: Any) -> Any:
            pairs = zip(parameters, given, strict=True)
            return result(*(got if want is types.Array else want for want, got in pairs)), generate

        resolve.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        resolve.__name__ = emit.__name__
        return intrinsic(resolve)

    return decorate


@primitive(types.int64, types.Array)
def address(_: Emitter, array: Value) -> Value:
    """Where an array's data starts."""
    return array
