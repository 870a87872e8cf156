"""The process that ranks and test servers fork from. It has the imports done, but has started no OpenMP threads."""

import multiprocessing

_FOR_RANKS = ["devtools.ranks", "numba.cpython.builtins", "numba.np.arraymath", "numba.np.linalg"]

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(_FOR_RANKS)


def preload_sglang() -> None:
    """Call it before the first fork."""
    CONTEXT.set_forkserver_preload([*_FOR_RANKS, "devtools.warm"])
