"""How the planners' inner functions are compiled.

They can be called only from compiled code, and are cached as part of it. Wrappers for Python would double the time
that compiling takes.
"""

from numba import njit

inner = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")

# For functions that make no array. Without reference counts, a call costs nothing for the arrays that it is passed.
lean = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)

# For the smallest of those. A call passes every field of every array in its tuples, which can cost more than they do.
inlined = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False, forceinline=True)


@lean
def next_random(state: int) -> int:
    """From 1 to 2**31 - 2, and the same on every rank."""
    return state * 48271 % 2147483647
