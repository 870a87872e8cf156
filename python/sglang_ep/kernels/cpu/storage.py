"""How the CPU kernels read tensors: their precision, and asking for memory early."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

# Hand torch tensors to Numba, which has no 16-bit floats.
#
# bfloat16 is passed as uint16 and float16 as int16, so a kernel's argument type tells it how to widen.


_CARRIERS = {torch.float32: torch.float32, torch.bfloat16: torch.uint16, torch.float16: torch.int16}
BFLOAT16, FLOAT16 = types.uint16, types.int16
SUPPORTED_DTYPES = tuple(_CARRIERS)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory, as an array."""
    if tensor.dtype not in _CARRIERS:
        raise TypeError(f"The CPU kernels read float32, bfloat16 and float16, not {tensor.dtype}")
    return tensor.detach().view(_CARRIERS[tensor.dtype]).numpy()


def as_float32(tensor: torch.Tensor) -> np.ndarray:
    """A contiguous float32 array, which is a copy only if it has to be."""
    return tensor.detach().float().contiguous().numpy()


@intrinsic
def widen(_: Context, value: types.Number) -> tuple[Signature, Callable[..., Value]]:
    """One stored element, as a float32."""

    def generate(context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]) -> Value:
        if value == BFLOAT16:
            word = builder.zext(args[0], ir.IntType(32))
            return builder.bitcast(builder.shl(word, word.type(16)), ir.FloatType())
        if value == FLOAT16:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())
        return args[0]

    return types.float32(value), generate


# Store weights in the checkpoint's precision under a float32 model: half the memory traffic, the same values.


def storage_dtype(model_dtype: torch.dtype, checkpoint_dtype: object) -> torch.dtype:
    """Return the dtype to keep weights in.

    checkpoint_dtype: as the model's config gives it, which may be a name, a dtype or None.
    """
    declared = getattr(torch, str(checkpoint_dtype).removeprefix("torch."), None)
    return declared if model_dtype == torch.float32 and declared in SUPPORTED_DTYPES else model_dtype


def fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds every value exactly."""
    return tensor.dtype == dtype or dtype == torch.float32 or torch.equal(tensor.to(dtype).float(), tensor.float())


def require_fit(tensor: torch.Tensor, dtype: torch.dtype, name: str) -> None:
    if not fits(tensor, dtype):
        raise ValueError(
            f"{name} is {tensor.dtype} and would be rounded, because the config's `dtype` says that the weights are "
            f'{dtype}. Correct the config, or pass --json-model-override-args \'{{"dtype": "float32"}}\'.'
        )


# Ask for memory before it is needed, where the hardware cannot guess what comes next.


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
