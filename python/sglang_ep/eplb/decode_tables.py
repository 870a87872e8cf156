"""Keep every layer's decode table planned for recent steps, without ever making a step wait."""

import logging
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sglang_ep.eplb.steps import DECODE, Planner, PlanRejectedError, Window
from sglang_ep.layers.moe.holdings import Holdings
from sglang_ep.layers.moe.rows import LogicalIds, RowIds
from sglang_ep.planning.replica_table import plan_table

logger = logging.getLogger(__name__)


class DecodeTables:
    """Every rank makes the same calls, and takes a table up at the same step.

    steps: those served by a table. plans: the tables taken up.
    """

    def __init__(
        self,
        balancer: Holdings,
        planner: Planner,
        expert_cost: float,
        planned: Callable[[float], None],
        must_agree: bool,
    ) -> None:
        """planned: is told how many seconds each plan took.

        must_agree: all ranks have the same tokens, and would compute a route twice, or never, if their tables differed.
        """
        self._must_agree = must_agree
        self._balancer, self._planner, self._expert_cost, self._planned = balancer, planner, expert_cost, planned
        self._windows: list[Window] = []
        self._load: np.ndarray | None = None
        self._has_load = self._outdated = False
        self._steps = self._run()
        self.steps = self.plans = 0

    def observe(self, window: Window) -> None:
        if window.phase == DECODE:
            self._windows.append(window)
            self._has_load = self._outdated = True

    def experts_moved(self) -> None:
        self._outdated = self._has_load

    def before_step(self, prefill: bool) -> None:
        self.steps += not prefill and not self._balancer.paused
        next(self._steps)

    def _run(self) -> Iterator[None]:
        balancer, must_agree = self._balancer, self._must_agree
        while True:
            while not self._outdated or balancer.paused:
                yield
            windows, held = self._windows, balancer.decode_rows()
            self._windows, self._outdated = [], False
            try:
                table = yield from self._planner.run(
                    partial(self._plan, windows, held), lambda table: zlib.crc32(table.data) if must_agree else 0
                )
            except PlanRejectedError as error:
                logger.error("Decode's table was not replaced, and the old one goes on serving: %s", error)
                continue
            # A layer that has changed since has other experts in these rows.
            unchanged = np.flatnonzero((held == balancer.decode_rows()).all(axis=1))
            balancer.set_turns(unchanged, RowIds(table[unchanged]))
            self.plans += 1

    def _plan(self, windows: list[Window], held: LogicalIds) -> np.ndarray:
        for window in windows:
            load = window.routes.result() / window.steps
            self._load = load if self._load is None else (self._load + load) / 2
        assert self._load is not None
        started = time.perf_counter()
        table = plan_table(self._load, held, self._balancer.rows.ranks, self._expert_cost)
        self._planned(time.perf_counter() - started)
        if (held[np.arange(len(table))[:, None, None], table] != np.arange(table.shape[1])[:, None]).any():
            raise ValueError("the table sends a route to a row that holds another expert")
        return table
