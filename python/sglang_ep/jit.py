"""How our Numba functions are compiled, and where the compiled code is kept."""

import functools
import hashlib
import logging
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numba import config, njit
from numba.core.caching import FunctionCache, InTreeCacheLocator, UserProvidedCacheLocator, UserWideCacheLocator

logger = logging.getLogger(__name__)

# Numba's cache on disk, made to work in a read-only container, and to notice a change in any source file.
#
# Where code is kept, and when it is stale, is up to a locator: Numba's documented way to change those. Numba has no
# such way to carry on after a file that it cannot read or write, so two methods of its cache are overridden.


_ROOT = Path(__file__).parents[1]


def cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Use this in place of `njit(cache=True)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(**options)(function)
        # The setting is the whole process's, and other packages' functions keep their own locators.
        theirs, config.CACHE_LOCATOR_CLASSES = config.CACHE_LOCATOR_CLASSES, f"{__name__}.Locator"
        try:
            dispatcher._cache = _ForgivingCache(function)
        finally:
            config.CACHE_LOCATOR_CLASSES = theirs
        return dispatcher

    return decorate


def cache_folder(dispatcher: Any) -> Path:
    return Path(dispatcher.stats.cache_path)


@functools.cache
def _source_hash(file: Path) -> str:
    """Hash a file and those of ours that it imports, since their code is compiled into its functions."""
    source = file.read_bytes()
    modules = re.findall(r"^from (sglang_ep\.\S+) import", source.decode(), re.MULTILINE)
    imported = [path for name in modules if (path := _ROOT / f"{name.replace('.', '/')}.py").is_file()]
    return hashlib.sha256(source + "".join(map(_source_hash, imported)).encode()).hexdigest()[:16]


class Locator(InTreeCacheLocator):
    """Names a function's files by the content of its source, and accepts a folder that cannot be written to.

    Numba goes by one file's time, which an image's layers round. The hash is in the files' names, so that an older
    version's are never opened: their index may name classes that no longer exist.
    """

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        super().__init__(function, file)
        self._hash, beside = _source_hash(Path(file)), super().get_cache_path()
        filled = any(Path(beside).glob(f"*.{function.__name__}-{self._hash}.*.nbi"))
        kinds = [UserProvidedCacheLocator, InTreeCacheLocator, *([] if filled else [UserWideCacheLocator])]
        writable = next(filter(None, (kind.from_function(function, file) for kind in kinds)), None)
        self._folder: str = writable.get_cache_path() if writable else beside

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "Locator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return self._folder

    def get_source_stamp(self) -> str:
        return self._hash

    get_disambiguator = get_source_stamp


class _ForgivingCache(FunctionCache):
    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except (EOFError, pickle.UnpicklingError, PermissionError):
            logger.warning("A file in %s cannot be read, so its function is compiled again", self.cache_path)
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        try:
            super().save_overload(signature, compiled)
        except (OSError, EOFError, pickle.UnpicklingError):
            _warn_not_kept()


@functools.cache
def _warn_not_kept() -> None:
    logger.warning("Compiled code cannot be kept for the next start: set NUMBA_CACHE_DIR to a folder that is writable")


# How the planners' functions are compiled.
#
# The inner ones can be called only from compiled code, and are cached as part of it. Wrappers for Python would double
# the time that compiling takes. So would arrays that are made in compiled code, and NumPy's expressions on them.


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
