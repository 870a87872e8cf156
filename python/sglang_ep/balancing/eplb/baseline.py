"""The baseline: the placement that SGLang's own EPLB would have, planned with its algorithm and on its schedule."""

import time
from functools import partial

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.history import LoadHistory, Part, windows_of
from sglang_ep.balancing.eplb.rebalancer import Side, require_every_expert
from sglang_ep.balancing.interfaces import PlanBaseline
from sglang_ep.balancing.planner import SGLANGS, PendingPlan, Planner
from sglang_ep.balancing.telemetry.observer import Observer, Rebalance
from sglang_ep.planning.metrics import rank_loads
from sglang_ep.planning.traffic.moves import keep_rows


class Baseline(Side):
    """Plans in `on` too, so that the balance can be compared with its own."""

    placement: np.ndarray

    def __init__(
        self,
        deployment: Deployment,
        placement: np.ndarray,
        algorithm: PlanBaseline,
        recent: LoadHistory,
        planner: Planner,
        observer: Observer,
    ) -> None:
        super().__init__(deployment.interval, recent, planner, observer)
        self._deployment, self.placement, self._algorithm = deployment, placement.copy(), algorithm

    def refit(self, parts: tuple[Part, ...]) -> None:
        self._counted, self._started = 0, time.perf_counter()
        self._pending = self._planner.start(SGLANGS, partial(self._plan, parts, self.placement), windows_of(parts))

    def after_step(self) -> Rebalance | None:
        if self.due:
            self.refit(self._recent.parts)
        elif (plan := self._pending) and plan.ready:
            self._pending = None
            return self._take_up(plan)
        return None

    def _take_up(self, plan: PendingPlan) -> Rebalance | None:
        if plan.fault:
            self._observer.skipped("failed", f"for the baseline, {plan.fault}; it keeps its old placement")
            return None
        placement, mean, before, after = plan.arrays[0], *(float(each.sum()) for each in plan.arrays[1:])
        if not mean or min(mean / before, 1) > self._deployment.threshold:
            return None
        self.placement = placement
        return Rebalance(mean / before, mean / after, None, self._started, plan.seconds, by_sglang=True)

    def _plan(self, parts: tuple[Part, ...], current: np.ndarray, layers: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return these layers' placement, their mean rank's load, and the busiest rank's before and after."""
        load, old = np.stack([part.of_layers(layers) for part in parts]), current[layers]
        ranks, planned = self._deployment.ranks, self._algorithm(load)
        require_every_expert(planned, old)
        # The order of a rank's experts makes no difference, so those that stay on it keep their rows.
        new = np.stack([keep_rows(*rows, ranks) for rows in zip(old, planned, strict=True)])
        # SGLang plans for a dense layer too, which has no experts to move.
        new = np.where(load.sum(axis=(0, 2))[:, None] > 0, new, old)
        peaks = (rank_loads(load, placement, ranks).max(axis=2).sum(axis=0) for placement in (old, new))
        return new, load.sum(axis=(0, 2)) / ranks, *peaks
