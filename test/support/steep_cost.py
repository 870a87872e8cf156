"""Make a small model's context cost as much as a long prompt's does on a GPU, so that its batches are cut."""

import re

from sglang_ep.requests.cost import CostFit, StepCost


def steep_cost():
    """`prepare` for a forked server."""
    start = CostFit.__init__
    CostFit.__init__ = lambda fit, _: start(fit, StepCost(1e-3, 1e-4, 2e-6, 1e-5, 1e-4))
    CostFit.add = lambda *_: None


def prefill_sizes(log, rank):
    return [int(size) for size in re.findall(rf"DP{rank} .*Prefill batch.*#new-token: (\d+)", log)]
