"""Expert-parallel load balancing for SGLang.

The names in `__all__` are the whole public Python API. Importing them loads neither torch nor SGLang.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang_ep.planning.step import plan_step

__all__ = ["plan_step"]


def __getattr__(name: str) -> Any:
    # Every SGLang process imports this package for its entry points, and most never need Numba.
    if name == "plan_step":
        from sglang_ep.planning.step import plan_step

        return plan_step
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
