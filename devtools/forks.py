"""The process that ranks and test servers fork from. It has the imports done, but has started no OpenMP threads."""

import multiprocessing
import sys
from types import SimpleNamespace
from unittest import mock

_FOR_RANKS = ["devtools.ranks", "numba.cpython.builtins", "numba.np.arraymath", "numba.np.linalg"]

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(_FOR_RANKS)


def preload_sglang() -> None:
    """Call it before the first fork."""
    CONTEXT.set_forkserver_preload([*_FOR_RANKS, "devtools.warm"])


def skip_libraries_in_hooks() -> None:
    """Call it in a fork server, after its imports.

    For each hook of another plugin, SGLang searches every module for the old function, and a fork then copies all
    their pages. The libraries that are imported by now have none of SGLang's functions.
    """
    from sglang.srt.plugins import hook_registry

    libraries = {name for name in sys.modules if not name.startswith(("sglang", "devtools", "support"))}
    propagate = hook_registry._propagate_patch

    def propagate_to_the_rest(*args: object) -> int:
        rest = {name: sys.modules[name] for name in sys.modules.keys() - libraries}
        with mock.patch.object(hook_registry, "sys", SimpleNamespace(modules=rest)):
            return propagate(*args)

    hook_registry._propagate_patch = propagate_to_the_rest
