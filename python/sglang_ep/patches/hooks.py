"""Change SGLang, and raise if that does not take. Its own `apply_hooks` logs the failure and carries on.

A hook still applies to a function whose arguments have changed, so their signatures are recorded for each release.
"""

import inspect
import json
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.plugins import hook_registry

SIGNATURES = Path(__file__).with_name("signatures")

# What each target was before its first change.
_originals: dict[str, Any] = {}


def _hook(target: str, kind: str, function: Callable[..., Any]) -> None:
    owner, name = _locate(target)
    old, kind_of_hook = vars(owner).get(name), hook_registry.HookType(kind)
    if isinstance(old, classmethod | staticmethod):
        setattr(owner, name, type(old)(hook_registry._wrap_fn(old.__func__, function, kind_of_hook)))
        return
    old = getattr(owner, name)
    setattr(owner, name, new := hook_registry._wrap_fn(old, function, kind_of_hook))
    if not isinstance(owner, type):
        _replace_imports(name, old, new)


def _replace_imports(name: str, old: object, new: object) -> None:
    """Only SGLang's modules and ours are searched for an alias. Searching every library too would take seconds."""
    for path, module in list(sys.modules.items()):
        variables = getattr(module, "__dict__", {})
        candidates = variables.copy() if path.startswith("sglang") else {name: variables.get(name)}
        for alias, value in candidates.items():
            if value is old:
                variables[alias] = new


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
    setattr(*_locate(target), value)


def _locate(target: str) -> tuple[Any, str]:
    """Return the target's module or class, and its name there. Notes what it is now, and raises if it is missing."""
    path, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(path)
    _originals.setdefault(target, getattr(owner, name))
    return owner, name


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
