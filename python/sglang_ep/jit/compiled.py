"""How the planners' functions are compiled.

The inner ones can be called only from compiled code, and are cached as part of it. Wrappers for Python would double the
time that compiling takes. So would arrays that are made in compiled code, and NumPy's expressions on them.
"""

import numpy as np
from numba import njit

from sglang_ep.jit.cache import cached

# For a function that Python calls, and that makes no array.
entry = cached(nogil=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)

# For functions that make arrays, whatever calls them.
inner = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=True)

# For functions that make no array. Without reference counts, a call costs nothing for the arrays that it is passed.
lean = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)

# For the smallest of those. A call passes every field of every array in its tuples, which can cost more than they do.
inlined = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False, forceinline=True)


@lean
def next_random(state: int) -> int:
    """Return the next state of a random sequence, from 1 to 2**31 - 2. It is the same on every rank."""
    return state * 48271 % 2147483647


@lean
def highest(values: np.ndarray) -> int:
    """Return the index of the highest value. NumPy's `argmax` is slow to compile."""
    best = 0
    for index in range(1, len(values)):
        if values[index] > values[best]:
            best = index
    return best


@lean
def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]
