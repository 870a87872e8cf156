"""The controller with no device: for `sglang-ep simulate`."""
