"""Choose the kernels and the clock for a device."""

import time
from collections.abc import Callable

import torch

from sglang_ep.kernels.audit import AuditKernels
from sglang_ep.kernels.balance import BalanceKernels


def kernels_for(device: torch.device) -> BalanceKernels:
    """Import only those that are needed, since a CPU host may have no Triton."""
    if device.type == "cpu":
        from sglang_ep.kernels.cpu import balance as on_cpu

        return on_cpu
    from sglang_ep.kernels.triton import balance as on_gpu

    return on_gpu


def audit_kernels_for(device: torch.device) -> AuditKernels:
    if device.type == "cpu":
        from sglang_ep.kernels.cpu import audit as on_cpu

        return on_cpu
    from sglang_ep.kernels.triton import audit as on_gpu

    return on_gpu


# The device's clock, which is read in stream order and into the device's memory.
#
# CUDA's events would not do. A graph's replay overwrites them, and under the overlap scheduler the next replay is
# queued before this one has ended, so that the host could read them only by waiting.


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
