"""A rank's balancing state, how it is built from a launch's arguments, and its check of itself."""

from sglang_ep.runtime.ep_runtime import EpRuntime

__all__ = ["EpRuntime"]
