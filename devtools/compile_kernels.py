"""Fill Numba's cache at install time, so that no first launch or test run has to."""

import torch

from sglang_ep.kernels.cpu.warm_up import warm_up_attention
from sglang_ep.layers.moe.warm_up import warm_up_dispatch
from sglang_ep.planning.placement.plan import warm_up_placement
from sglang_ep.planning.replica_table import warm_up_table

if __name__ == "__main__":
    print("Compiling the planners and the CPU kernels for this host (about two minutes)")
    for dtype in (torch.bfloat16, torch.float32):
        warm_up_dispatch(dtype, moonep=True)
        warm_up_attention(dtype)
    warm_up_placement()
    warm_up_table()
