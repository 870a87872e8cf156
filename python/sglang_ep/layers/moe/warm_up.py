"""Compile the planner and the dispatch kernels, or load them from Numba's cache, before the first request."""

import numpy as np
import torch

from sglang_ep.kernels.cpu.routes import assign_routes, count_routes, split_by_rank
from sglang_ep.layers.moe.ids import LogicalIds
from sglang_ep.layers.moe.rows import RowLayout
from sglang_ep.layers.moe.runner import run_experts
from sglang_ep.planning.step import plan_step


def warm_up_dispatch(weight_dtype: torch.dtype, *, moonep: bool) -> None:
    """One token, one expert and one rank, with the argument types that serving uses."""
    slots, weights = np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)
    placement = LogicalIds(np.zeros(1, np.int64))
    if moonep:
        plan = plan_step(count_routes(slots, 1)[None], placement[None], [[-1]])
        assign_routes(slots, placement, plan.sent_by(0), placement[None])
    split_by_rank(slots, weights, 1, 1)
    layout = RowLayout.group(torch.zeros(1, 1, dtype=torch.float32), slots, weights, placement)
    run_experts(layout, torch.zeros(1, 2, 1, dtype=weight_dtype), torch.zeros(1, 1, 1, dtype=weight_dtype))
