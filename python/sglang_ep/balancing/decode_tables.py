"""Keep every layer's decode table planned for the recent steps."""

import logging
from collections import deque
from functools import partial

import numpy as np

from sglang_ep.balancing.holdings import Holdings, LogicalIds, RowIds
from sglang_ep.balancing.planner import PendingPlan, Planner
from sglang_ep.balancing.windows import DECODE, TABLE, Window
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.dispatch.replica_table import plan_table
from sglang_ep.planning.loads import windows_since_change

logger = logging.getLogger(__name__)

# A window's weight halves in so many steps, and this many windows are kept.
_HALF_LIFE, _WINDOWS = 32, 16


class DecodeTables:
    """Plans the table again after each decode window, and as soon as a row that it may use has another expert.

    steps: those served by a table. plans: the tables taken up. costs: for the next plan.
    """

    def __init__(self, holdings: Holdings, planner: Planner, costs: Costs) -> None:
        self._holdings, self._planner = holdings, planner
        self.costs = costs
        self._windows: deque[Window] = deque(maxlen=_WINDOWS)
        self._pending: tuple[PendingPlan, LogicalIds] | None = None
        self._outdated = False
        self.steps = self.plans = 0

    def observe(self, window: Window) -> None:
        if window.phase == DECODE:
            self._windows.append(window)
            self._outdated = True

    def rows_changed(self) -> None:
        self._outdated = bool(self._windows)

    def after_step(self, phase: str) -> None:
        self.steps += phase == DECODE
        if self._pending and self._pending[0].ready:
            self._take_up(*self._pending)
            self._pending = None
        if self._outdated and not self._pending:
            windows, held = tuple(self._windows), self._holdings.decode_rows()
            self._pending = self._planner.start(TABLE, partial(self._plan, self.costs, windows, held), windows), held
            self._outdated = False

    def _take_up(self, plan: PendingPlan, held: LogicalIds) -> None:
        if plan.fault:
            logger.error("Decode's table was not replaced, and the old one goes on serving: %s", plan.fault)
            return
        # A layer that has changed since has other experts in these rows.
        unchanged = np.flatnonzero((held == self._holdings.decode_rows()).all(axis=1))
        self._holdings.set_turns(unchanged, RowIds(plan.arrays[0][unchanged]))
        self.plans += 1

    def _plan(
        self, costs: Costs, windows: tuple[Window, ...], held: LogicalIds, layers: np.ndarray
    ) -> tuple[np.ndarray]:
        steps, own = np.array([window.steps for window in windows]), held[layers]
        weights = np.diff(0.5 ** (np.append(steps[::-1].cumsum()[::-1], 0) / _HALF_LIFE))
        loads = np.stack([window.routes_a_step(layers) for window in windows])
        weights = (weights[:, None] * windows_since_change(loads))[..., None]
        load = (loads * weights).sum(axis=0) / weights.sum(axis=0)
        carrying = costs.carrying if costs.crossing else 0
        table = plan_table(load, own, self._holdings.rows.ranks, costs.read, carrying, costs.slowness)
        if (own[np.arange(len(table))[:, None, None], table] != np.arange(table.shape[1])[:, None]).any():
            raise ValueError("the table sends a route to a row that holds another expert")
        return (table,)
