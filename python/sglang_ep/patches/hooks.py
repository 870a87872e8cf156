"""Change SGLang, and raise if that does not take. Its own `apply_hooks` logs the failure and carries on."""

import logging
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins import hook_registry


def _hook(target: str, kind: str, function: Callable[..., Any]) -> None:
    # The registry logs a line for each hook, which would bury the launch's own.
    level = hook_registry.logger.level
    hook_registry.logger.setLevel(logging.WARNING)
    try:
        hook_registry.HookRegistry._apply_target(target, [(hook_registry.HookType(kind), function, None)])
    finally:
        hook_registry.logger.setLevel(level)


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
