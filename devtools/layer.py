"""One rank's part of an MoE layer, on the server's own balancing but with no SGLang: for tests and benchmarks."""

import functools
import time

import numpy as np
import torch
import torch.distributed as dist

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.rank import Rank, RankExperts
from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.config import EpConfig, Plan
from sglang_ep.cpu.cores import calm_gloo_threads
from sglang_ep.distributed.transport import Transport
from sglang_ep.kernels.balance import Tokens
from sglang_ep.layers.moe import all_to_all
from sglang_ep.layers.moe.all_to_all import Routes
from sglang_ep.layers.moe.cpu_runner import RowLayout, run_experts
from sglang_ep.planning.cost.model import CPU_COSTS
from sglang_ep.planning.dispatch.plain import static_targets

CPU = torch.device("cpu")


def new_group(purpose: str) -> dist.ProcessGroup:
    """Make a group of all the ranks, for one kind of work on another thread."""
    with calm_gloo_threads():
        return dist.new_group(group_desc=purpose)


# For ranks that build many layers, and use one at a time.
reused_group = functools.cache(new_group)


class RankLayer:
    """Dispatches, computes and combines a batch.

    method: `plain` (SGLang's `static` map), `balanced`, `table`, or MoonEP's `exact`, `ahead` or `shared`.
    Every `layers` calls make a step, and share its counting and planning.
    After a call, `arrived` and `layout` are what this rank computed, and `expert_seconds` how long that took.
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
        local_control: bool = False,
    ) -> None:
        """weights: every expert's gate and up projections, and its down projection, each [experts, ...]."""
        self.transport, self.method, self._layers, self._calls = transport, method, layers, 0
        self.rank, self.ranks = transport.rank, transport.size
        config = EpConfig(
            moonep_prefetch_slots=slots,
            moonep_tolerance=tolerance,
            moonep_plan="exact" if method == "exact" else "ahead",
            moonep_slot_memory="shared" if method == "shared" else "per-layer",
            plan=Plan(balanced=True, moonep=method in ("exact", "ahead", "shared")),
        )
        costs = CPU_COSTS._replace(copy=copy_cost, read=expert_cost)
        deployment = Deployment(config, self.ranks, nodes, costs, expert_cost, local_control=local_control)
        # An unfilled slot is NaN, so that computing with one cannot go unnoticed.
        width = len(placement) // self.ranks + config.prefetch_slots
        self.tensors = [tensor.new_full((width, *tensor.shape[1:]), torch.nan) for tensor in weights]
        experts = RankExperts(placement[None], [0], lambda _: self.tensors, CPU)
        self.observer = Observer(slots_last=config.slots_serve_decode)
        self.parts = Rank(deployment, experts, transport, reused_group, self.observer)
        self.rows, self.balancer, self.controller = self.parts.rows, self.parts.balancer, self.parts.controller
        self.load(weights, placement)

    def load(self, weights: list[torch.Tensor], placement: np.ndarray) -> None:
        """Write the placed rows, as a rebalance does. Every rank calls this at the same step."""
        self.weights, self.placement = weights, placement
        with self.parts.writing_homes():
            self._write_homes()
        self.controller.follow(placement[None])
        static = static_targets(placement, self.ranks, self.parts.deployment.nodes)[self.rank]
        self._static = torch.from_numpy(np.append(self.rows.of_slots(static), -1)).int()

    def update(self, weights: list[torch.Tensor]) -> None:
        """Write the placed rows, as a weight update does on one rank."""
        self.parts.weights_changed()
        self.weights = weights
        self._write_homes()

    def __call__(self, routes: Routes, prefill: bool = True) -> torch.Tensor:
        """Compute a batch whose routes are to logical experts."""
        parts, balances = self.parts, self.method != "plain"
        first, last = (balances and self._calls % self._layers == layer for layer in (0, self._layers - 1))
        self._calls += 1
        if first:
            parts.before_step(PREFILL if prefill else DECODE)
        if balances:
            ids = self.balancer.rewrite(
                0, routes.ids, Tokens(), prefill=self.method != "table" and parts.balances_batch(prefill)
            ).rows
        else:
            ids = self._static[routes.ids]
        if self.controller.plans_batch:
            ids = parts.redirect(0, ids)
        self.arrived, handle = all_to_all.dispatch(self.transport, routes._replace(ids=ids), self.rows.width)
        parts.after_dispatch(0)
        started = time.perf_counter()
        self.layout = RowLayout.group(self.arrived.ids, self.arrived.weights, self.rows.width)
        results = run_experts(self.arrived.hidden, self.layout, *self.tensors)
        self.expert_seconds = time.perf_counter() - started
        combined = all_to_all.combine(self.transport, results, handle)
        if last:
            parts.after_step()
        return combined

    def totals(self) -> object:
        """Return what the slots have done, once the sums under way are in."""
        self.parts.collectives.afterwards(int).result()
        return self.observer.slots

    def _write_homes(self) -> None:
        for own, tensor in zip(self.tensors, self.weights, strict=True):
            own[: self.rows.placed] = tensor[self.placement.reshape(self.ranks, -1)[self.rank]]
