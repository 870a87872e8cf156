"""The start-up check: before a server serves, prove that a route meets its expert wherever it is sent.

`routes` shows that the balancer sends a route to a row that should hold its expert, `copies` that the row has that
expert's bytes, and `results` that the dispatcher and the runner compute with that row.
"""

import time

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from sglang_ep.balancing.rank import Rank
from sglang_ep.runtime.startup.copies import check_copies
from sglang_ep.runtime.startup.results import check_results
from sglang_ep.runtime.startup.routes import check_routes


@torch.no_grad()
def check_layers(model: torch.nn.Module, layers: dict[int, FusedMoE], rank: Rank) -> float:
    """Every rank calls this, and all stop alike. It changes no placement and no count. Returns the seconds taken."""
    started = time.perf_counter()
    check_copies(layers, rank)
    check_routes(layers, rank)
    check_results(model, layers, rank)
    return time.perf_counter() - started
