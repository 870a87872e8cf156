"""What timing adds to a rank's step: its marks, its sums, and the fits of the costs, on all of its threads."""

import time
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from devtools.layer import CPU, RankLayer, new_group
from sglang_ep.balancing.balancer import StepCounts
from sglang_ep.balancing.collectives import GlooMessages, HostCollectives
from sglang_ep.balancing.controller import CostFitter
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.planner import Planner
from sglang_ep.balancing.timers import RankTimes, StepTimer
from sglang_ep.balancing.windows import COSTS
from sglang_ep.config import EpConfig
from sglang_ep.distributed.transport import HostTransport
from sglang_ep.kernels.choice import clock_for
from sglang_ep.layers.moe.all_to_all import Routes
from sglang_ep.planning.cost.crossings import Links
from sglang_ep.planning.cost.model import CPU_COSTS

# A few of Granite's layers, at half its experts.
LAYERS, EXPERTS, TOP_K, HIDDEN, WIDTH = 4, 16, 4, 1024, 512
TOKENS, _STEPS = {"prefill": 256, "decode": 16}, 2000


def timing_cost():
    """Returns, by phase, the seconds of processor time that timing takes in a step, and that the MoE layers do."""
    return {phase: (_timing(phase), _layers(tokens)) for phase, tokens in TOKENS.items()}


def _timing(phase):
    from sglang_ep.runtime.build import time_layer

    observer, collectives, stamp = Observer(), HostCollectives(new_group("counts"), CPU), clock_for(CPU)
    deployment = Deployment(EpConfig(), 2, 1, CPU_COSTS, links=Links(1))
    timer = StepTimer(deployment, (LAYERS, range(LAYERS)), dist.get_rank(), stamp, collectives, CPU)
    times = RankTimes(timer, stamp, collectives, CPU, observer.times)
    planner = Planner(GlooMessages(new_group, [COSTS]), observer, 2, LAYERS)
    fitter, calls = CostFitter(planner, times), []
    for index in range(LAYERS):
        layer = SimpleNamespace(layer_id=index, run_moe_core=int, dispatcher=SimpleNamespace(dispatch=int, combine=int))
        time_layer(layer, timer)
        calls += [layer.dispatcher.dispatch, layer.run_moe_core, layer.dispatcher.combine]
    counts = StepCounts(
        *torch.ones((3, LAYERS, EXPERTS), dtype=torch.int32), torch.ones((LAYERS, 5), dtype=torch.int32)
    )

    started = time.process_time()
    for _ in range(_STEPS):
        times.before_step(phase, "on", None, 1)
        for call in calls:
            call()
        planner.after_step()
        fitter.after_step()
        times.after_step(counts)
        # A real step is longer than a sum or a fit.
        if collectives._asked_at:
            collectives._last[1].result()
        for plan in planner._running:
            plan.shares.result()
    assert observer.times.parts[phase]["steps"] == 16
    return (time.process_time() - started) / _STEPS


def _layers(tokens):
    weights = [torch.randn(EXPERTS, 2 * WIDTH, HIDDEN), torch.randn(EXPERTS, HIDDEN, WIDTH)]
    layer = RankLayer(HostTransport(dist.group.WORLD), "plain", np.arange(EXPERTS), weights)
    ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices.int()
    routes = Routes(torch.randn(tokens, HIDDEN), ids, torch.ones(ids.shape))
    layer(routes)
    started = time.process_time()
    for _ in range(4 * LAYERS):
        layer(routes)
    return (time.process_time() - started) / 4
