"""`--moonep-plan exact`: plan each batch from all ranks' counts, copy hot experts, and redirect the routes."""

import time

import numpy as np
import torch

from sglang_ep.layers.moe.balancer import Balancer, to_device
from sglang_ep.layers.moe.moonep.base import MoonEP, PrefetchTotals
from sglang_ep.layers.moe.moonep.copies import SlotCopier
from sglang_ep.layers.moe.rows import LogicalIds
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.planning.batch_planner import BatchPlanner


class ExactSlots(MoonEP):
    """seconds: the host's time from the counts' arrival until the plan and the copies have left, added up."""

    balancer: Balancer

    def __init__(
        self,
        balancer: Balancer,
        copier: SlotCopier,
        transport: Transport,
        *,
        tolerance: float,
        copy_cost: float,
        shared: bool = False,
    ) -> None:
        """transport: for the counts. The options are `BatchPlanner`'s."""
        super().__init__(balancer, copier)
        self._transport, rows = transport, balancer.rows
        nodes = rows.ranks // balancer.source.node_size
        self._planners = [
            BatchPlanner(
                rows.ranks, rows.prefetch, nodes=nodes, tolerance=tolerance, copy_cost=copy_cost, shared=shared
            )
            for _ in balancer.held
        ]
        self._stale: set[int] = set()
        self._totals, self._copied, self.seconds = np.zeros(3, np.int64), False, 0.0

    def weights_changed(self) -> None:
        """Empty each layer's slots at its next batch. The news travels with the counts, so all ranks do so together."""
        self._stale = set(range(len(self._planners)))

    def redirect(self, layer: int, rows: torch.Tensor, expert_cost: float) -> torch.Tensor:
        """rows: [tokens, top_k] from the balancer. Returns the rows that the plan has for the same routes."""
        experts = self.balancer.experts_of(layer, rows).flatten()
        report = experts.new_zeros(2 + self.balancer.experts).index_add_(0, experts + 2, torch.ones_like(experts))
        report[:1].fill_(layer in self._stale)
        self._stale.discard(layer)
        gathered, by_expert = self._transport.all_gather(report), experts.argsort(stable=True)
        targets, lengths, counts = self.plan(layer, gathered.cpu().numpy(), expert_cost, rows.device)
        self.balancer.recount(layer, counts[1:])
        planned = targets.repeat_interleave(lengths, output_size=len(experts))
        return torch.empty_like(planned).scatter_(0, by_expert, planned).view(rows.shape).to(rows.dtype)

    def plan(self, layer: int, reports: np.ndarray, expert_cost: float, device: torch.device) -> torch.Tensor:
        """The host's section, during which the device waits. `BatchPlanner.plan_for_rank` has the shapes."""
        started, balancer, planner = time.perf_counter(), self.balancer, self._planners[layer]
        runs = np.empty((3, 1 + balancer.rows.total), np.int32)
        wanted = planner.plan_for_rank(
            reports, balancer.resident(layer), expert_cost, self._transport.rank, runs, self._totals
        )
        on_device, copies = to_device(runs, device), self.totals.copies
        self.totals = PrefetchTotals(*self._totals.tolist())
        if self.totals.copies > copies:
            self.copier.start(layer, LogicalIds(wanted))
            self._copied = True
        self.seconds += time.perf_counter() - started
        return on_device

    def before_experts(self, layer: int) -> None:
        if self._copied:
            # Only the counts need this, and so it has waited until the tokens had left.
            self.balancer.set_prefetched(np.array([layer]), LogicalIds(self._planners[layer].prefetched))
            self._copied = False
        self.copier.join(layer)
