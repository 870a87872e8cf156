"""Expert-parallel load balancing for SGLang.

The names in `__all__` are the whole public Python API. Importing them loads neither torch nor SGLang.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang_ep.engine import engine_status, set_engine_mode
    from sglang_ep.formats.load import read_load
    from sglang_ep.planning.dispatch.local_split import split_routes
    from sglang_ep.planning.dispatch.route_tokens import route_tokens
    from sglang_ep.planning.exact.step import plan_step
    from sglang_ep.planning.placement.plan import plan_placement
    from sglang_ep.planning.slots import plan_slots

__all__ = [
    "engine_status",
    "plan_placement",
    "plan_slots",
    "plan_step",
    "read_load",
    "route_tokens",
    "set_engine_mode",
    "split_routes",
]

_MODULES = {
    "engine_status": "sglang_ep.engine",
    "plan_placement": "sglang_ep.planning.placement.plan",
    "plan_slots": "sglang_ep.planning.slots",
    "plan_step": "sglang_ep.planning.exact.step",
    "read_load": "sglang_ep.formats.load",
    "route_tokens": "sglang_ep.planning.dispatch.route_tokens",
    "set_engine_mode": "sglang_ep.engine",
    "split_routes": "sglang_ep.planning.dispatch.local_split",
}


def __getattr__(name: str) -> object:
    # Every SGLang process imports this package for its entry points, and most never need Numba.
    if name in _MODULES:
        globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
