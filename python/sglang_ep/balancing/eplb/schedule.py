"""Keep the live placement at that of the side that serves: ours, or the baseline's."""

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.history import LoadHistory
from sglang_ep.balancing.eplb.migration import Migrator
from sglang_ep.balancing.eplb.sides import Baseline, Rebalancer, Side
from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.interfaces import Device, PlanBaseline
from sglang_ep.balancing.observer import Observer, Rebalance
from sglang_ep.balancing.planner import Planner
from sglang_ep.balancing.windows import Window
from sglang_ep.config import BASELINE, OFF, ON


class EplbSchedule:
    """Each side plans a placement of its own. Its next interval begins when its experts have arrived.

    baseline: None in a replay that has only our side.
    """

    def __init__(
        self,
        deployment: Deployment,
        holdings: Holdings,
        planner: Planner,
        device: Device,
        observer: Observer,
        algorithm: PlanBaseline | None,
    ) -> None:
        self._holdings, self._device = holdings, device
        self.recent = LoadHistory(len(holdings.held), holdings.experts, deployment.interval)
        self.migrator = Migrator(deployment, holdings, device, observer)
        self.baseline = algorithm and Baseline(
            deployment, holdings.placements, algorithm, self.recent, planner, observer
        )
        self.rebalancer = Rebalancer(deployment, holdings, self.recent, planner, device, observer, self.baseline)
        self._sides: dict[str, Side] = {ON: self.rebalancer}
        if self.baseline:
            self._sides[BASELINE] = self.baseline
        self._serving, self._in_trial = OFF, False
        # The side whose placement the experts are still to go to.
        self._awaited: Side | None = None

    @property
    def due(self) -> bool:
        """Whether the side that serves will start a plan after this step."""
        return self._serving in self._sides and self._sides[self._serving].due

    @property
    def planning(self) -> bool:
        return any(side.planning for side in self._sides.values())

    @property
    def settled(self) -> bool:
        return not self._awaited and not self.migrator.moving

    def serve(self, side: str, in_trial: bool = False, refit: bool = False) -> None:
        """Drop what is under way, and go to that side's placement. Under OFF, the experts stay where they are.

        in_trial: neither side plans unless it is told to. refit: this one first plans for the recent load.
        """
        self.migrator.cancel()
        for each in self._sides.values():
            each.cancel()
        self._serving, self._in_trial, self._awaited = side, in_trial, self._sides.get(side)
        if side == ON and self.rebalancer.placement is None:
            self.rebalancer.placement = self._holdings.placements.copy()
        if refit and self._awaited and self.recent.parts:
            self._awaited.refit(self.recent.parts)
        self._set_out(None)

    def refit_both(self) -> None:
        for side in self._sides.values():
            side.refit(self.recent.parts)

    def observe(self, window: Window) -> None:
        self.recent.add(window)
        if self._serving == ON and not self._in_trial:
            self.rebalancer.observe(window, self.settled)

    def count(self, steps: int) -> None:
        if self._in_trial or self._serving == OFF:
            return
        if self._serving == ON and self.settled:
            self.rebalancer.count(steps)
        if self.baseline and (self._serving == ON or self.settled):
            self.baseline.count(steps)

    def after_step(self) -> None:
        if self._serving == OFF:
            return
        records = {name: side.after_step() for name, side in self._sides.items()}
        if self.baseline and records[BASELINE]:
            self._device.baseline_changed(self.baseline.placement)
        record = None if self._in_trial else records.get(self._serving)
        if record and not self._awaited:
            placement = self._sides[self._serving].placement
            assert placement is not None
            self.migrator.begin(placement, record, quickly=record.by_sglang)
        self._set_out(record)

    def restore(self, placement: np.ndarray) -> None:
        """Go back to a placement that is neither side's."""
        self.migrator.begin(placement, None, quickly=True)

    def _set_out(self, record: Rebalance | None) -> None:
        if (side := self._awaited) and not side.planning:
            assert side.placement is not None
            self._awaited = None
            self.migrator.begin(side.placement, record, quickly=True)
