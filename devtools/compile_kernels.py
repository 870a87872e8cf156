"""Fill Numba's cache at install time, so that no first launch or test run has to."""

import numpy as np
import torch

from sglang_ep import plan_step
from sglang_ep.kernels.balance import Source, Tokens
from sglang_ep.kernels.cpu.warm_up import warm_up_attention
from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.cpu_runner import warm_up_runner
from sglang_ep.layers.moe.rows import Rows
from sglang_ep.planning.batch_planner import warm_up_batches
from sglang_ep.planning.copy_sources import warm_up_sources
from sglang_ep.planning.placement.plan import warm_up_placement
from sglang_ep.planning.replica_table import warm_up_table
from sglang_ep.planning.slot_planner import warm_up_slots

if __name__ == "__main__":
    print("Compiling the planners and the CPU kernels for this host (about two minutes)")
    for dtype in (torch.bfloat16, torch.float32):
        warm_up_runner(dtype)
        warm_up_attention(dtype)
    Balancer(np.zeros((1, 2), np.int64), Rows(2, 1), Source(0, 2), 0, torch.device("cpu")).warm_up(1, Tokens())
    plan_step([[1]], [[0]], [[-1]]).sent_by(0)
    for warm_up in (warm_up_batches, warm_up_sources, warm_up_slots, warm_up_placement, warm_up_table):
        warm_up()
