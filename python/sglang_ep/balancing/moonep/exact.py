"""`--moonep-plan exact`: plan each batch from all ranks' counts, copy hot experts, and redirect the routes."""

import time

import numpy as np
import torch

from sglang_ep.balancing.balancer import Balancer
from sglang_ep.balancing.collectives import to_device
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.holdings import LogicalIds
from sglang_ep.balancing.moonep.peer_slots import PeerCopier
from sglang_ep.balancing.observer import Observer
from sglang_ep.distributed.transport import Transport


class ExactSlots:
    """Plans the batches of all layers. Every rank makes the same calls, whether or not it has tokens."""

    def __init__(
        self, deployment: Deployment, balancer: Balancer, copier: PeerCopier | None, transport: Transport
    ) -> None:
        """Start with empty slots. copier: None if there are no slots. transport: for the counts."""
        self._balancer, self._copier, self._transport = balancer, copier, transport
        self._planners = [deployment.batch_planner() for _ in balancer.held]
        self._copied = False
        # Since the last report: the copies, the slots used without one and the routes in slots; and the host's time.
        self._totals, self._seconds = np.zeros(3, np.int64), 0.0

    def empty_slots(self) -> None:
        for planner in self._planners:
            planner.prefetched.fill(-1)

    def redirect(self, layer: int, rows: torch.Tensor, expert_cost: float) -> torch.Tensor:
        """Plan a batch, and return the rows that the plan has for its routes. rows: [tokens, top_k], the balancer's."""
        experts = self._balancer.experts_of(layer, rows).flatten()
        report = experts.new_zeros(1 + self._balancer.experts).index_add_(0, experts + 1, torch.ones_like(experts))
        gathered, by_expert = self._transport.all_gather(report), experts.argsort(stable=True)
        targets, lengths, counts = self.plan(layer, gathered.cpu().numpy(), expert_cost, rows.device)
        self._balancer.recount(layer, counts[1:])
        planned = targets.repeat_interleave(lengths, output_size=len(experts))
        return torch.empty_like(planned).scatter_(0, by_expert, planned).view(rows.shape).to(rows.dtype)

    def plan(self, layer: int, reports: np.ndarray, expert_cost: float, device: torch.device) -> torch.Tensor:
        """Do the host's part, during which the device waits. `BatchPlanner.plan_for_rank` has the shapes."""
        started, balancer, copies = time.perf_counter(), self._balancer, self._totals[0]
        runs = np.empty((3, 1 + balancer.rows.total), np.int32)
        wanted = self._planners[layer].plan_for_rank(
            reports, balancer.resident(layer), expert_cost, self._transport.rank, runs, self._totals
        )
        on_device = to_device(runs, device)
        if self._copier and self._totals[0] > copies:
            self._copier.start(layer, LogicalIds(wanted))
            self._copied = True
        self._seconds += time.perf_counter() - started
        return on_device

    def held(self, layer: int) -> LogicalIds:
        """Return the expert in each row by the layer's last plan, [ranks, width]."""
        return LogicalIds(np.hstack((self._balancer.resident(layer), self._planners[layer].prefetched)))

    def after_dispatch(self, layer: int) -> bool:
        """Enter the new copies in the holdings, and say if there were any. That can wait until the tokens have left."""
        copied, self._copied = self._copied, False
        if copied:
            self._balancer.set_prefetched(np.array([layer]), LogicalIds(self._planners[layer].prefetched))
        return copied

    def report(self, observer: Observer) -> None:
        """Tell the observer of the step that has run."""
        if self._seconds:
            copies, hits, _ = self._totals.tolist()
            observer.prefetched(copies)
            observer.slots_hit(hits)
            observer.planned("step", self._seconds)
            self._totals[:], self._seconds = 0, 0.0
