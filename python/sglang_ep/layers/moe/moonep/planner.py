"""One layer's planner, on the host: from a batch's counts to who computes what, with the copies made."""

import time
from typing import NamedTuple

import numpy as np

from sglang_ep.layers.moe.ids import LogicalIds
from sglang_ep.layers.moe.moonep.horizon import CopyHorizon
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots
from sglang_ep.layers.moe.moonep.stats import MoonEPStats
from sglang_ep.planning.step import StepPlan, plan_step


class Planned(NamedTuple):
    """held: [ranks, rows] the logical expert in each physical row. A rank that has one twice uses the first."""

    plan: StepPlan
    held: LogicalIds


class BatchPlanner:
    def __init__(self, slots: PrefetchSlots, *, tolerance: float, copy_cost: float) -> None:
        """copy_cost: what one copy costs, in routes. tolerance: `plan_step`'s."""
        self._tolerance, self._copy_cost = tolerance, copy_cost
        self._horizon = CopyHorizon(len(slots.table), tolerance)
        self.stale = False
        self.slots = slots
        self.stats = MoonEPStats()
        self.planner_seconds = 0.0

    def weights_changed(self) -> None:
        """Drop the slots at the next step. The news travels with the counts, so all ranks drop them together."""
        self.stale = True

    def plan(self, reports: np.ndarray, placement: LogicalIds, expert_cost: int) -> Planned:
        """reports: [ranks, P + 1] each source's live routes, by the slot that SGLang chose; and then its `stale`."""
        if reports[:, -1].any():
            self.slots.drop()
            self.stale = False
        slot_counts = reports[:, :-1]
        counts = np.zeros((len(reports), placement.max() + 1), np.int64)
        np.add.at(counts.T, placement, slot_counts.T)

        resident = LogicalIds(placement.reshape(len(reports), -1))
        started = time.perf_counter()
        plan = plan_step(
            counts,
            resident,
            self.slots.table,
            tolerance=self._tolerance,
            copy_cost=self._copy_cost / self._horizon.steps,
            expert_cost=expert_cost,
            nodes=self.slots.nodes,
        )
        self.planner_seconds += time.perf_counter() - started
        copies = self.slots.fill(LogicalIds(plan.prefetched), resident)
        self._horizon.observe(plan.routes.sum(axis=0) + expert_cost * (plan.routes > 0).sum(axis=0), copies > 0)
        self._account(slot_counts, resident, plan, copies)
        return Planned(plan, LogicalIds(np.hstack((resident, plan.prefetched))))

    def _account(self, slot_counts: np.ndarray, resident: LogicalIds, plan: StepPlan, copies: int) -> None:
        ranks = len(resident)
        as_computed = plan.routes.sum(axis=0)
        away = plan.routes.T.copy()
        away[np.arange(ranks)[:, None], resident] = 0
        self.stats.mean_load += int(as_computed.sum()) / ranks
        self.stats.peak_as_routed += int(slot_counts.reshape(ranks, ranks, -1).sum(axis=(0, 2)).max())
        self.stats.peak_as_computed += int(as_computed.max())
        self.stats.copies += copies
        self.stats.slot_hits += int(np.count_nonzero(away)) - copies
        self.stats.prefetched_routes += int(away.sum())
