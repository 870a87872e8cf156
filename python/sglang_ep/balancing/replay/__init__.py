"""The controller with no device: for shadow mode and `sglang-ep simulate`."""
