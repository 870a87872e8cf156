"""The `incremental` rebalancer: count for an interval, plan, and then move experts while serving goes on."""

import time
from functools import partial

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.history import LoadHistory, Part
from sglang_ep.balancing.eplb.migration import Migration
from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.interfaces import Device, Sample
from sglang_ep.balancing.planner import PLACEMENT, PendingPlan, Planner
from sglang_ep.balancing.telemetry.observer import Observer, Rebalance
from sglang_ep.planning.placement.rebalance import Decision, Findings

# Traffic that has changed within this many intervals of a rebalance may do so again, so it gets only the best moves.
_UNSETTLED_INTERVALS = 8


class Rebalancer:
    """Is counting, planning or moving. The next interval begins when a rebalance has ended or been skipped."""

    def __init__(
        self, deployment: Deployment, holdings: Holdings, planner: Planner, device: Device, observer: Observer
    ) -> None:
        self._deployment, self._holdings, self._planner = deployment, holdings, planner
        self._device, self._observer, self.policy = device, observer, deployment.rebalance_policy()
        self.history = LoadHistory(len(holdings.held), holdings.experts, deployment.interval)
        self._counted = self._planned_from = 0
        # The intervals since the placement was last fitted to a good sample of tokens.
        self._since_fit = _UNSETTLED_INTERVALS
        self._pending: PendingPlan | None = None
        self._migration: Migration | None = None
        self._record, self._started = Rebalance(), 0.0

    @property
    def due(self) -> bool:
        return self._counted >= self._deployment.interval

    @property
    def moving(self) -> bool:
        return self._migration is not None

    def count(self, steps: int) -> None:
        if not self._pending and not self._migration:
            self._counted += steps

    def after_step(self) -> None:
        if self.due:
            parts, self._counted, self._started = self.history.take(), 0, time.perf_counter()
            sample = self._device.take_sample(restart=True) if self.policy.time_model else None
            self._since_fit += 1
            frugal = self._since_fit <= _UNSETTLED_INTERVALS
            plan = partial(self._plan, parts, self._holdings.placements.copy(), sample, frugal)
            self._pending = self._planner.start(PLACEMENT, plan, [window for part in parts for window in part.windows])
            self._planned_from = sum(part.steps for part in parts)
        elif self._pending and self._pending.ready:
            self._take_up(self._pending)
            self._pending = None

    def move(self) -> np.ndarray:
        """Make one step's moves. Returns the layers that have switched to their new placement."""
        migration, record, started = self._migration, self._record, time.perf_counter()
        assert migration
        batch, layers = migration.advance()
        self._device.stage(batch)
        if len(layers):
            self._device.switch(layers, migration.new[layers])
            self._holdings.place(layers, migration.new[layers])
            self._observer.moved(migration.moves - record.moves, self._holdings.placements)
        record.moves, record.steps, now = migration.moves, record.steps + 1, time.perf_counter()
        record.seconds, record.longest_step = now - self._started, max(record.longest_step, now - started)
        if migration.done:
            self._migration = None
            self._observer.rebalanced(record)
        return layers

    def weights_updated(self) -> None:
        if self._migration:
            self._device.discard_staged()
            self._migration.restart()

    def cancel(self) -> None:
        """Give up a rebalance that is under way. The layers that have switched stay so."""
        if self._migration:
            self._device.discard_staged()
            self._observer.gave_up(self._migration.moves)
        self._pending = self._migration = None

    def _take_up(self, plan: PendingPlan) -> None:
        deployment, current = self._deployment, self._holdings.placements
        if plan.fault:
            decision = Decision(current, 0, 0, "failed", f"{plan.fault}; the old placement goes on serving")
        else:
            decision = self.policy.decide(Findings(*plan.arrays), current, self._planned_from)
        if plan.fault or not decision.skipped:
            self.history.forget()
        if decision.skipped:
            self._observer.skipped(decision.skipped, decision.why)
            return
        limits = deployment.config.eplb_max_moves_per_step, deployment.layers_per_step
        self._migration = Migration(current, decision.placement, deployment.ranks, deployment.node_size, *limits)
        self._record = Rebalance(decision.before, decision.after, decision.speed_up, planner_seconds=plan.seconds)
        if decision.well_sampled:
            self._since_fit = 0

    def _plan(
        self, parts: tuple[Part, ...], current: np.ndarray, sample: Sample | None, frugal: bool, layers: np.ndarray
    ) -> Findings:
        load = np.stack([part.of_layers(layers) for part in parts])
        tokens = [sample.result().get(layer, np.empty((0, 0))) for layer in layers.tolist()] if sample else None
        found = self.policy.plan(load, current[layers], tokens, frugal)
        every = np.arange(self._holdings.experts)
        if found.placement.shape != current[layers].shape or not all(
            np.array_equal(np.unique(row), every) for row in found.placement
        ):
            raise ValueError("its placement does not have a slot for every expert")
        return found
