"""MoonEP: plan each batch from all ranks' counts, copy hot experts into prefetch slots, and redirect the routes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sglang_ep.layers.moe.balancer import Balancer, to_device
from sglang_ep.layers.moe.moonep.slots import SideStream, fill_slots
from sglang_ep.layers.moe.rows import LogicalIds
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.planning.batch_planner import BatchPlanner
from sglang_ep.planning.local_split import first_rows


@dataclass
class PrefetchTotals:
    """Since the start, over all layers and ranks. They are the same on every rank."""

    copies: int = 0
    slot_hits: int = 0
    prefetched_routes: int = 0


class ExactPlanner:
    """Every rank calls `redirect` for every planned batch of a layer, tokens or none, and `join` before its experts."""

    def __init__(
        self,
        balancer: Balancer,
        transport: Transport,
        tensors_of: Callable[[int], Sequence[torch.Tensor]],
        device: torch.device,
        *,
        tolerance: float,
        copy_cost: float,
    ) -> None:
        """tensors_of: gives a layer's per-expert tensors. copy_cost: what one copy costs, in routes."""
        self._balancer, self._transport, self._tensors_of = balancer, transport, tensors_of
        rows, self._side_stream = balancer.rows, SideStream(device)
        nodes = rows.ranks // balancer.source.node_size
        self._planners = [
            BatchPlanner(rows.ranks, rows.prefetch, nodes=nodes, tolerance=tolerance, copy_cost=copy_cost)
            for _ in balancer.held
        ]
        self._stale: set[int] = set()
        self.totals, self.seconds = PrefetchTotals(), 0.0

    def weights_changed(self) -> None:
        """Empty each layer's slots at its next batch. The news travels with the counts, so all ranks do so together."""
        self._stale = set(range(len(self._planners)))

    def redirect(self, layer: int, rows: torch.Tensor, expert_cost: float) -> torch.Tensor:
        """rows: [tokens, top_k] from the balancer. Returns the rows that the plan has for the same routes."""
        experts = self._balancer.experts_of(layer, rows).flatten()
        # Padding is counted in the first entry, which then gives way to the news of a weight update.
        report = experts.new_zeros(1 + self._balancer.experts).index_add_(0, experts + 1, torch.ones_like(experts))
        report[:1].fill_(layer in self._stale)
        gathered, by_expert = self._transport.all_gather(report), experts.argsort(stable=True)
        reports = gathered.cpu().numpy()

        started = time.perf_counter()
        plan = to_device(self._plan(layer, reports, len(experts), expert_cost), rows.device)
        self.seconds += time.perf_counter() - started
        self._balancer.recount(layer, plan[len(experts) :])
        return torch.empty_like(experts).scatter_(0, by_expert, plan[: len(experts)]).view(rows.shape).to(rows.dtype)

    def join(self) -> None:
        self._side_stream.join()

    def _plan(self, layer: int, reports: np.ndarray, routes: int, expert_cost: float) -> np.ndarray:
        """Starts the copies. Returns the row for each route in order of expert, and then each row's routes."""
        balancer, planner = self._balancer, self._planners[layer]
        if reports[:, 0].any():
            planner.empty_slots()
            self._stale.discard(layer)
        resident = LogicalIds(balancer.placements[layer].reshape(balancer.rows.ranks, -1))
        plan, copied = planner.plan(reports[:, 1:], resident, expert_cost)
        if copies := int(copied.sum()):
            with self._side_stream.fork():
                wanted = LogicalIds(np.where(copied, plan.prefetched, -1))
                fill_slots(self._transport, self._tensors_of(layer), resident, wanted, balancer.source.node_size)
            balancer.set_prefetched(layer, LogicalIds(plan.prefetched))

        row_of = first_rows(np.hstack((resident, plan.prefetched)), balancer.experts)
        in_slots = plan.routes[(plan.routes > 0) & (row_of % balancer.rows.width >= balancer.rows.placed)]
        self.totals.copies += copies
        self.totals.slot_hits += len(in_slots) - copies
        self.totals.prefetched_routes += int(in_slots.sum())

        share = plan.sent_by(self._transport.rank)
        live = row_of[share > 0].repeat(share[share > 0])
        return np.concatenate((np.full(routes - len(live), -1), live, np.bincount(live, minlength=balancer.rows.total)))
