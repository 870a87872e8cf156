"""Choose the balancer's kernels for a device."""

import torch

from sglang_ep.kernels.balance import BalanceKernels


def kernels_for(device: torch.device) -> BalanceKernels:
    """Import only the ones that are needed, since a CPU host may have no Triton."""
    if device.type == "cpu":
        from sglang_ep.kernels.cpu import balance as on_cpu

        return on_cpu
    from sglang_ep.kernels.triton import balance as on_gpu

    return on_gpu
