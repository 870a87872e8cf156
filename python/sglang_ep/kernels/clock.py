"""The device's clock, which is read in stream order and into the device's memory.

CUDA's events would not do. A graph's replay overwrites them, and under the overlap scheduler the next replay is queued
before this one has ended, so that the host could read them only by waiting.
"""

import time
from collections.abc import Callable

import torch

# Adds the time in nanoseconds, times a sign, to one entry of a flat int64 tensor. So -1 and then 1 add a duration.
Stamp = Callable[[torch.Tensor, int, int], None]


def clock_for(device: torch.device) -> Stamp | None:
    """Return the function that reads this device's clock, or None for an accelerator other than NVIDIA's."""
    if device.type == "cpu":
        return _stamp_on_cpu
    if device.type != "cuda" or torch.version.hip:
        return None
    from sglang_ep.kernels.triton.clock import stamp

    return stamp


def _stamp_on_cpu(times: torch.Tensor, index: int, sign: int) -> None:
    times.numpy()[index] += sign * time.perf_counter_ns()
