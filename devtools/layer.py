"""One rank's part of an MoE layer, from the server's own parts but with no SGLang: for tests and benchmarks."""

import functools
import time

import numpy as np
import torch
import torch.distributed as dist

from sglang_ep.config import EpConfig
from sglang_ep.eplb.background import PlannerThread, RankSum
from sglang_ep.eplb.meter import BalanceMeter
from sglang_ep.eplb.slots_ahead import LastingSlots
from sglang_ep.eplb.steps import DECODE, PREFILL
from sglang_ep.kernels.balance import Source, Tokens
from sglang_ep.layers.moe import all_to_all
from sglang_ep.layers.moe.all_to_all import Routes
from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.cpu_runner import RowLayout, run_experts
from sglang_ep.layers.moe.holdings import SlotUse
from sglang_ep.layers.moe.moonep.base import MoonEP
from sglang_ep.layers.moe.moonep.copies import SlotCopier
from sglang_ep.layers.moe.moonep.exact import ExactSlots
from sglang_ep.layers.moe.rows import Rows
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.planning.cost_model import CPU_COSTS
from sglang_ep.planning.plain_dispatch import static_targets
from sglang_ep.planning.slot_planner import SlotPlanner
from sglang_ep.portable.gloo_threads import calm_gloo_threads

CPU = torch.device("cpu")


@functools.cache
def side_group(purpose: str) -> dist.ProcessGroup:
    """All the ranks, for one kind of work on another thread."""
    with calm_gloo_threads():
        return dist.new_group(group_desc=purpose)


class RankLayer:
    """method: `plain` (SGLang's `static` map), `balanced`, `table`, or MoonEP's `exact` or `ahead`, whose options
    these are. Under `ahead`, every `layers` calls make a step, and share its counting and planning.

    After a step, `arrived` and `layout` are what this rank computed, and `expert_seconds` how long that took.
    """

    def __init__(
        self,
        transport: Transport,
        method: str,
        placement: np.ndarray,
        weights: list[torch.Tensor],
        *,
        slots: int = 0,
        nodes: int = 1,
        layers: int = 1,
        tolerance: float = EpConfig.moonep_tolerance,
        copy_cost: float = CPU_COSTS.copy,
        expert_cost: float = CPU_COSTS.read,
    ) -> None:
        """weights: every expert's gate and up projections, and its down projection, each [experts, ...]."""
        self.transport, self.method, self._nodes, self._expert_cost = transport, method, nodes, expert_cost
        self._layers, self._calls = layers, 0
        self.rank, self.ranks = transport.rank, transport.size
        self.rows = Rows(self.ranks, len(placement) // self.ranks, slots)
        # An unfilled slot is NaN, so that computing with one cannot go unnoticed.
        self.tensors = [tensor.new_full((self.rows.width, *tensor.shape[1:]), torch.nan) for tensor in weights]
        source, use = Source(self.rank, self.ranks // nodes), SlotUse.BOTH if method == "ahead" else SlotUse.NEITHER
        self.balancer = balancer = Balancer(placement[None], self.rows, source, self.rank, CPU, use)
        copier = SlotCopier(balancer, Transport(side_group("copies")), lambda _: self.tensors, CPU)
        self.moonep, self.meter = MoonEP(balancer, copier), None
        if method == "exact":
            self.moonep = ExactSlots(balancer, copier, transport, tolerance=tolerance, copy_cost=copy_cost)
        if method == "ahead":
            policy = SlotPlanner(tolerance=tolerance, copy_cost=copy_cost, read_cost=expert_cost, nodes=nodes)
            self.planner = PlannerThread(side_group("votes"))
            self.moonep = LastingSlots(balancer, copier, [0], policy, self.planner, lambda _: None, lambda: None)
            rank_sum = RankSum(side_group("counts"), CPU)
            self.meter = BalanceMeter((1, balancer.experts), self.rows, CPU, rank_sum, lambda *_: None)
            self.meter.listeners.append(self.moonep.observe)
            self.meter.slots_used = self.moonep.slots_used
        self.load(weights, placement)

    def load(self, weights: list[torch.Tensor], placement: np.ndarray) -> None:
        self.weights, self.placement = weights, placement
        for own, tensor in zip(self.tensors, weights, strict=True):
            own[: self.rows.placed] = tensor[placement.reshape(self.ranks, -1)[self.rank]]
        self.balancer.place(np.array([0]), placement[None])
        static = self.rows.of_slots(static_targets(placement, self.ranks, self._nodes)[self.rank])
        self._static = torch.from_numpy(np.append(static, -1)).int()

    def __call__(self, routes: Routes, prefill: bool = True) -> torch.Tensor:
        """routes: with logical experts."""
        first, last = (self._calls % self._layers == layer for layer in (0, self._layers - 1))
        self._calls += 1
        if first and self.meter:
            self.balancer.clear_counts()
            self.moonep.before_step(prefill)
        if self.method == "plain":
            ids = self._static[routes.ids]
        else:
            split = prefill and self.method in ("balanced", "ahead")
            ids = self.balancer.rewrite(0, routes.ids, Tokens(), split=split)
        if self.method == "exact":
            ids = self.moonep.redirect(0, ids, self._expert_cost)
        self.arrived, handle = all_to_all.dispatch(self.transport, routes._replace(ids=ids), self.rows.width)
        self.moonep.before_experts(0)
        started = time.perf_counter()
        self.layout = RowLayout.group(self.arrived.ids, self.arrived.weights, self.rows.width)
        results = run_experts(self.arrived.hidden, self.layout, *self.tensors)
        self.expert_seconds = time.perf_counter() - started
        combined = all_to_all.combine(self.transport, results, handle)
        if last and self.meter:
            self.meter.add(self.balancer.step_counts(), PREFILL if prefill else DECODE)
            self.moonep.after_step()
        return combined
