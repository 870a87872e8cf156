"""Numba's cache on disk, made to work in a read-only container, and to notice a change in any source file."""

import functools
import hashlib
import logging
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import caching

logger = logging.getLogger(__name__)

_ROOT = Path(__file__).parents[2]


def cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """In place of `njit(cache=True)`, which raises at import if it finds no folder to write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(**options)(function)
        dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


def cache_folder(dispatcher: Any) -> Path:
    return Path(dispatcher._cache.cache_path)


@functools.cache
def _source_hash(file: Path) -> str:
    """Of a file and those of ours that it imports, since their code is compiled into its functions."""
    source = file.read_bytes()
    modules = re.findall(r"^from (sglang_ep\.\S+) import", source.decode(), re.MULTILINE)
    imported = [path for name in modules if (path := _ROOT / f"{name.replace('.', '/')}.py").is_file()]
    return hashlib.sha256(source + "".join(map(_source_hash, imported)).encode()).hexdigest()


class _ByContent:
    """Numba goes by a file's time, which an image's layers round."""

    _py_file: str

    def get_source_stamp(self) -> str:
        return _source_hash(Path(self._py_file))


class _Given(_ByContent, caching.UserProvidedCacheLocator):
    """In NUMBA_CACHE_DIR."""


class _BesideSource(_ByContent, caching.InTreeCacheLocator):
    """If that can be written to."""


class _InHome(_ByContent, caching.UserWideCacheLocator):
    """In the user's cache folder."""


class _ReadOnly(_BesideSource):
    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_ReadOnly | None":
        return cls(function, file)


class _FilledEarlier(_ReadOnly):
    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_ReadOnly | None":
        locator = cls(function, file)
        return locator if any(Path(locator.get_cache_path()).glob(f"*.{function.__name__}-*.nbi")) else None


class _Places(caching.CompileResultCacheImpl):
    _locator_classes = (_Given, _BesideSource, _FilledEarlier, _InHome, _ReadOnly)


class _Cache(caching.FunctionCache):
    _impl_class = _Places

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
