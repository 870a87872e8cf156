"""Dispatch that plans each batch: count, plan, prefetch, then send the routes where the plan has them."""

import time

import numpy as np

from sglang_ep.kernels.cpu.routes import assign_routes, count_routes
from sglang_ep.layers.moe.dispatch import Dispatched, Routes, send_routes
from sglang_ep.layers.moe.ids import LogicalIds, RowAddresses
from sglang_ep.layers.moe.moonep.horizon import CopyHorizon
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots
from sglang_ep.layers.moe.moonep.stats import MoonEPStats
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.planning.step import StepPlan, plan_step

# Reading an expert from memory takes a core about as long as computing this many of its routes.
CPU_EXPERT_COST = 3


class MoonEPDispatcher:
    def __init__(
        self,
        transport: Transport,
        slots: PrefetchSlots,
        *,
        tolerance: float,
        copy_cost: float,
        expert_cost: int = 0,
    ) -> None:
        """copy_cost: what one copy costs, in routes. The rest are `plan_step`'s."""
        self._transport = transport
        self._tolerance, self._copy_cost, self._expert_cost = tolerance, copy_cost, expert_cost
        self._horizon = CopyHorizon(transport.size, tolerance)
        self._stale = False
        self.slots = slots
        self.stats = MoonEPStats()
        self.planner_seconds = 0.0

    def weights_changed(self) -> None:
        """Drop the slots at the next step. The news travels with the counts, so all ranks drop them together."""
        self._stale = True

    def dispatch(self, routes: Routes, placement: LogicalIds) -> Dispatched:
        rank, ranks = self._transport.rank, self._transport.size
        slot_counts = self._gather_counts(routes, len(placement))
        counts = np.zeros((ranks, placement.max() + 1), np.int64)
        np.add.at(counts.T, placement, slot_counts.T)

        resident = LogicalIds(placement.reshape(ranks, -1))
        started = time.perf_counter()
        plan = plan_step(
            counts,
            resident,
            self.slots.table,
            tolerance=self._tolerance,
            copy_cost=self._copy_cost / self._horizon.steps,
            expert_cost=self._expert_cost,
            nodes=self.slots.nodes,
        )
        self.planner_seconds += time.perf_counter() - started
        copies = self.slots.fill(LogicalIds(plan.prefetched), resident)
        self._account(slot_counts, resident, plan, copies)

        held = np.hstack((resident, plan.prefetched))
        addresses = RowAddresses(assign_routes(routes.slots, placement, plan.sent_by(rank), held))
        return send_routes(self._transport, routes, addresses, LogicalIds(held[rank]))

    def _gather_counts(self, routes: Routes, placed: int) -> np.ndarray:
        """[ranks, P] each source's live routes, by the placed slot that SGLang chose for them."""
        gathered = self._transport.all_gather(np.append(count_routes(routes.slots, placed), self._stale))
        if gathered[:, -1].any():
            self.slots.drop()
            self._stale = False
        return gathered[:, :-1]

    def _account(self, slot_counts: np.ndarray, resident: LogicalIds, plan: StepPlan, copies: int) -> None:
        ranks = len(resident)
        as_computed = plan.routes.sum(axis=0)
        away = plan.routes.T.copy()
        away[np.arange(ranks)[:, None], resident] = 0
        self._horizon.observe(as_computed + self._expert_cost * (plan.routes > 0).sum(axis=0), copies > 0)
        self.stats.mean_load += int(as_computed.sum()) / ranks
        self.stats.peak_as_routed += int(slot_counts.reshape(ranks, ranks, -1).sum(axis=(0, 2)).max())
        self.stats.peak_as_computed += int(as_computed.max())
        self.stats.copies += copies
        self.stats.slot_hits += int(np.count_nonzero(away)) - copies
        self.stats.prefetched_routes += int(away.sum())
