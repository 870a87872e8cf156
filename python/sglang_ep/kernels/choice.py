"""Choose the kernels for a device. Only those that are needed are imported, since a CPU host may have no Triton."""

import torch

from sglang_ep.kernels.audit import AuditKernels
from sglang_ep.kernels.balance import BalanceKernels


def kernels_for(device: torch.device) -> BalanceKernels:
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
