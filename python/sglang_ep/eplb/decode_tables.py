"""Keep every layer's decode table planned for recent steps, without ever making a step wait."""

import logging
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

import numpy as np

from sglang_ep.eplb.background import PlannerThread, PlanRejectedError
from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.rows import PlacedSlots
from sglang_ep.planning.replica_table import plan_table

logger = logging.getLogger(__name__)


class DecodeTables:
    """Every rank makes the same calls, and takes a table up at the same step.

    steps: those served by a table. plans: the tables taken up.
    """

    def __init__(
        self, balancer: Balancer, planner: PlannerThread, expert_cost: float, planned: Callable[[float], None]
    ) -> None:
        """planned: is told how many seconds each plan took."""
        self._balancer, self._planner, self._expert_cost, self._planned = balancer, planner, expert_cost, planned
        self._windows: list[Future[np.ndarray]] = []
        self._load: np.ndarray | None = None
        self._has_load = self._outdated = False
        self._steps = self._run()
        self.steps = self.plans = 0

    def after_decode_step(self, load: Future[np.ndarray] | None) -> None:
        """load: if the step ends a window, its mean routes a step from all ranks, [layers, experts]."""
        self.steps += 1
        if load:
            self._windows.append(load)
            self._has_load = self._outdated = True

    def experts_moved(self) -> None:
        self._outdated = self._has_load

    def before_step(self) -> None:
        next(self._steps)

    def _run(self) -> Iterator[None]:
        balancer = self._balancer
        # Ranks that all have the same tokens would count a route twice, or never, if their tables differed.
        must_agree = balancer.source.rank < 0
        while True:
            while not self._outdated:
                yield
            windows, placements = self._windows, balancer.placements.copy()
            self._windows, self._outdated = [], False
            try:
                table = yield from self._planner.run(
                    partial(self._plan, windows, placements), lambda table: zlib.crc32(table.data) if must_agree else 0
                )
            except PlanRejectedError as error:
                logger.error("Decode's table was not replaced, and the old one goes on serving: %s", error)
                continue
            # A layer that has moved since has other experts in these slots.
            unmoved = np.flatnonzero((placements == balancer.placements).all(axis=1))
            balancer.set_turns(unmoved, PlacedSlots(table[unmoved]))
            self.plans += 1

    def _plan(self, windows: list[Future[np.ndarray]], placements: np.ndarray) -> np.ndarray:
        for window in windows:
            self._load = window.result() if self._load is None else (self._load + window.result()) / 2
        assert self._load is not None
        started = time.perf_counter()
        table = plan_table(self._load, placements, self._balancer.rows.ranks, self._expert_cost)
        self._planned(time.perf_counter() - started)
        if (placements[np.arange(len(table))[:, None, None], table] != np.arange(table.shape[1])[:, None]).any():
            raise ValueError("the table sends a route to a slot that holds another expert")
        return table
