"""The `incremental` rebalancer: count for an interval, and plan the moves that will repay themselves."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.history import MEMORY_STEPS, LoadHistory, Part, windows_of
from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.interfaces import Device, Sample
from sglang_ep.balancing.planner import PLACEMENT, PendingPlan, Planner
from sglang_ep.balancing.telemetry.observer import Observer, Rebalance
from sglang_ep.planning.placement.rebalance import Decision, Findings, RebalancePolicy

# Traffic that has changed within this many intervals of a rebalance may do so again, so it gets only the best moves.
_UNSETTLED_INTERVALS = 8


class Rebalancer:
    """Plans our side's placement.

    placement: the last that it has decided on or served with; None before either. policy: for the next plan.
    """

    def __init__(
        self, deployment: Deployment, holdings: Holdings, planner: Planner, device: Device, observer: Observer
    ) -> None:
        self._interval, self._holdings, self._planner = deployment.interval, holdings, planner
        self._device, self._observer, self.policy = device, observer, deployment.rebalance_policy()
        self.history = LoadHistory(len(holdings.held), holdings.experts, deployment.interval)
        self.placement: np.ndarray | None = None
        self._counted = self._planned_from = 0
        # The intervals since the placement was last fitted to a good sample of tokens.
        self._since_fit = _UNSETTLED_INTERVALS
        self._pending: PendingPlan | None = None
        self._scheduled, self._started = True, 0.0

    @property
    def due(self) -> bool:
        return self._counted >= self._interval

    @property
    def planning(self) -> bool:
        return self._pending is not None

    def count(self, steps: int) -> None:
        self._counted += steps * (not self._pending)

    def refit(self, parts: tuple[Part, ...]) -> None:
        """Plan now what the schedule would come to, if this load lasted."""
        part = sum(part.steps for part in parts) / max(self._interval, MEMORY_STEPS)
        self.history.take()
        self.history.forget()
        self._start(parts, replace(self.policy, move_cost=self.policy.move_cost * min(part, 1)), scheduled=False)

    def after_step(self) -> Rebalance | None:
        """Start a plan if one is due. Returns a record, if `placement` has just changed."""
        if self.due:
            self.placement, self._since_fit = None, self._since_fit + 1
            self._start(self.history.take(), self.policy, scheduled=True)
        elif (plan := self._pending) and plan.ready:
            self._pending = None
            return self._take_up(plan)
        return None

    def cancel(self) -> None:
        self._pending = None

    def _start(self, parts: tuple[Part, ...], policy: RebalancePolicy, scheduled: bool) -> None:
        if self.placement is None:
            self.placement = self._holdings.placements.copy()
        self._counted, self._scheduled, self._started = 0, scheduled, time.perf_counter()
        sample = self._device.take_sample(restart=True) if policy.time_model else None
        frugal = scheduled and self._since_fit <= _UNSETTLED_INTERVALS
        plan = partial(self._plan, policy, parts, self.placement, sample, frugal)
        self._pending = self._planner.start(PLACEMENT, plan, windows_of(parts))
        self._planned_from = sum(part.steps for part in parts)

    def _take_up(self, plan: PendingPlan) -> Rebalance | None:
        assert self.placement is not None
        if plan.fault:
            decision = Decision(self.placement, 0, 0, "failed", f"{plan.fault}; the old placement goes on serving")
        else:
            decision = self.policy.decide(Findings(*plan.arrays), self.placement, self._planned_from)
        if plan.fault or not decision.skipped:
            self.history.forget()
        if decision.skipped:
            if plan.fault or self._scheduled:
                self._observer.skipped(decision.skipped, decision.why)
            return None
        self.placement = decision.placement
        if decision.well_sampled:
            self._since_fit = 0
        return Rebalance(decision.before, decision.after, decision.speed_up, self._started, plan.seconds)

    def _plan(
        self,
        policy: RebalancePolicy,
        parts: tuple[Part, ...],
        current: np.ndarray,
        sample: Sample | None,
        frugal: bool,
        layers: np.ndarray,
    ) -> Findings:
        load = np.stack([part.of_layers(layers) for part in parts])
        tokens = [sample.result().get(layer, np.empty((0, 0))) for layer in layers.tolist()] if sample else None
        found = policy.plan(load, current[layers], tokens, frugal)
        require_every_expert(found.placement, current[layers])
        return found


def require_every_expert(placement: np.ndarray, like: np.ndarray) -> None:
    """Refuse a plan that would lose an expert. like: a valid placement of the same layers."""
    every = np.unique(like)
    if placement.shape != like.shape or not all(np.array_equal(np.unique(row), every) for row in placement):
        raise ValueError("its placement does not have a slot for every expert")
