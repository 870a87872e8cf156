"""Hand torch tensors to Numba, which has no 16-bit floats.

bfloat16 is passed as uint16 and float16 as int16, so a kernel's argument type tells it how to widen.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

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
