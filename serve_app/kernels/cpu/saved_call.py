"""Repeating a kernel's call on another thread, with no Python in between.

Numba takes some 40 µs to unpack a forward pass's arguments, and holds the interpreter's lock
meanwhile. If every thread did that for itself, the last of 32 would start 2 ms late.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from serve_app.kernels.cpu.emit import I32, I64, POINTER, Emitter, Value, primitive

WORDS = 512  # room for a saved call

_REPEATER = ir.FunctionType(ir.VoidType(), [POINTER, POINTER])
# Numba's functions take places for a result and for an exception, and then each array field by
# field. So this argument is the address of the first array's data.
_FIRST_DATA = 6


def _save_call(context: Any, builder: Value, _signature: Any, args: list[Value]) -> None:
    assert not context.enable_nrt, "a late thread would count references that are gone"
    kernel = builder.function
    fields = [POINTER, *(argument.type for argument in kernel.args)]
    layout = ir.LiteralStructType(fields)
    assert context.get_abi_sizeof(layout) <= 8 * WORDS
    e = Emitter(builder)
    saved = e.at(args[0])
    for index, value in enumerate([_repeater(kernel, layout), *kernel.args]):
        e.store(value, _field(e, layout, saved, index))


def _repeater(kernel: Value, layout: Value) -> Value:
    """A function that calls `kernel` with saved arguments, but other data in the first array."""
    function = ir.Function(kernel.module, _REPEATER, kernel.module.get_unique_name("repeat"))
    function.linkage = "internal"
    e = Emitter(ir.IRBuilder(function.append_basic_block()))
    saved, data = function.args
    args = [
        e.load(argument.type, _field(e, layout, saved, index))
        for index, argument in enumerate(kernel.args, 1)
    ]
    args[:2] = (e.ir.alloca(argument.type.pointee) for argument in kernel.args[:2])
    args[_FIRST_DATA] = e.ir.inttoptr(e.ir.ptrtoint(data, I64), args[_FIRST_DATA].type)
    e.ir.call(kernel, args, attrs=["noinline"])
    e.ir.ret_void()
    return function


def _field(e: Emitter, layout: Value, start: Value, index: int) -> Value:
    return e.ir.gep(start, [I32(0), I32(index)], source_etype=layout)


@intrinsic  # type: ignore[untyped-decorator]
def save_call(_context: Any, address: Any) -> Any:
    """Save the call of the function that this stands in, whose first argument is an array."""
    return types.void(types.int64), _save_call


@primitive(types.void, types.int64, types.int64)
def repeat_call(e: Emitter, address: Value, first_data: Value) -> None:
    repeater = e.ir.inttoptr(e.load(I64, e.at(address)), _REPEATER.as_pointer())
    e.ir.call(repeater, [e.at(address), e.at(first_data)])
