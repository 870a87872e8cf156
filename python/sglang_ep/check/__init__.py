"""`sglang-ep check`: read a launch command, resolve it as if on its GPUs, and edit it."""
