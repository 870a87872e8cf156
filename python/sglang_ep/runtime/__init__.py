"""Build a rank's balancing from a launch's arguments, join it to SGLang's step, and check it before serving."""

from sglang_ep.runtime.ep_runtime import EpRuntime

__all__ = ["EpRuntime"]
