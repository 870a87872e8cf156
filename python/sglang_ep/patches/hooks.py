"""Change SGLang, and raise if that does not take. Its own `apply_hooks` logs the failure and carries on."""

import logging
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins import hook_registry


def _hook(target: str, kind: str, function: Callable[..., Any]) -> None:
    propagate = hook_registry._propagate_patch
    # The registry logs a line for each hook, which would bury the launch's own.
    hook_registry.logger.addFilter(_is_warning)
    # It also searches every module for the old function, which takes long, and no module imports a method.
    hook_registry._propagate_patch = lambda old, new, owner: (
        0 if isinstance(owner, type) else propagate(old, new, owner)
    )
    try:
        hook_registry.HookRegistry._apply_target(target, [(hook_registry.HookType(kind), function, None)])
    finally:
        hook_registry._propagate_patch = propagate
        hook_registry.logger.removeFilter(_is_warning)


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def before(target: str, function: Callable[..., None]) -> None:
    """function(*args, **kwargs)"""
    _hook(target, "before", function)


def after(target: str, function: Callable[..., Any]) -> None:
    """function(result, *args, **kwargs), which returns a new result or None to keep it."""
    _hook(target, "after", function)


def around(target: str, function: Callable[..., Any]) -> None:
    """function(original, *args, **kwargs)"""
    _hook(target, "around", function)


def replace(target: str, function: Callable[..., Any]) -> None:
    """function(*args, **kwargs)"""
    _hook(target, "replace", function)


def assign(target: str, value: object) -> None:
    """Set a variable that must exist already."""
    owner, _, name = target.rpartition(".")
    holder = pkgutil.resolve_name(owner)
    getattr(holder, name)
    setattr(holder, name, value)
