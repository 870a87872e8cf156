"""Change SGLang, and raise if that does not take. Its own `apply_hooks` logs the failure and carries on.

A hook still applies to a function whose arguments have changed, so their signatures are recorded for each release.
"""

import inspect
import json
import logging
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.plugins import hook_registry

SIGNATURES = Path(__file__).with_name("signatures")

# What each target was before its first change.
_originals: dict[str, Any] = {}


def _hook(target: str, kind: str, function: Callable[..., Any]) -> None:
    _note_original(target)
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
    _note_original(target)
    owner, _, name = target.rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, value)


def _note_original(target: str) -> None:
    owner, _, name = target.rpartition(".")
    _originals.setdefault(target, getattr(pkgutil.resolve_name(owner), name))


def signatures() -> dict[str, str]:
    """Return the signature of each of SGLang's own functions and classes that this process has changed."""
    return {
        target: _signature(original)
        for target, original in sorted(_originals.items())
        if callable(original) and str(getattr(original, "__module__", "")).startswith("sglang.")
    }


def _signature(function: Callable[..., Any]) -> str:
    """Leave out the annotations, and any default whose text may differ between processes."""
    plain = (bool, int, float, str, type(None))
    parameters = [
        each.replace(annotation=each.empty)
        if each.default is each.empty or type(each.default) in plain
        else each.replace(annotation=each.empty, default=...)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def changed_signatures() -> list[str]:
    """Describe each way in which `signatures` differs from the recorded release that it is most like."""
    found, by_release = signatures(), []
    for file in sorted(SIGNATURES.glob("*.json")):
        recorded = json.loads(file.read_text())
        by_release.append(
            [
                f"{target} takes {now}, but in SGLang {file.stem} it {f'takes {old}' if old else 'is not patched'}"
                for target, now in found.items()
                if now != (old := recorded.get(target))
            ]
        )
    return min(by_release, key=len, default=[])
