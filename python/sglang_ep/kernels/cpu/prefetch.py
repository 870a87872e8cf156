"""Ask for memory before it is needed, where the hardware cannot guess what comes next."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

_LINE_BITS = 512
_I32 = ir.IntType(32)
_FOR_READING, _INTO_L2, _DATA = _I32(0), _I32(2), _I32(1)


def line_elements(dtype: types.Number) -> int:
    return int(_LINE_BITS // dtype.bitwidth)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> None:
    """Emit one prefetch instruction. It never faults, so the address may lie past an array's end."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, _FOR_READING, _INTO_L2, _DATA])


@intrinsic
def prefetch(_: Context, values: types.Array) -> tuple[Signature, Callable[..., None]]:
    """Prefetch every cache line of a contiguous array."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        array = context.make_array(values)(context, builder, args[0])
        index = array.nitems.type
        with cgutils.for_range_slice(builder, index(0), array.nitems, index(line_elements(values.dtype))) as (at, _):
            emit_prefetch(builder, array.data, at)

    return types.void(values), generate
