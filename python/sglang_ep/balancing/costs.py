"""Have the first rank fit the costs, so that all take up the same figures at the same step."""

import logging

from sglang_ep.balancing.interfaces import Times
from sglang_ep.balancing.planner import COSTS, PendingPlan, Planner
from sglang_ep.planning.cost.measured import Measured

logger = logging.getLogger(__name__)


class CostFitter:
    """With no all-to-all, ranks that had other figures would choose other replicas, and lose or repeat routes."""

    def __init__(self, planner: Planner, times: Times) -> None:
        self._planner, self._times, self.measured = planner, times, Measured()
        self._pending: PendingPlan | None = None

    def after_step(self) -> bool:
        """Returns whether `measured` has changed."""
        old, plan = self.measured, self._pending
        if not plan and (fit := self._times.take_fit()):
            self._pending = self._planner.start_whole(COSTS, lambda: fit(old).arrays())
        elif plan and plan.ready:
            self._pending = None
            if plan.fault:
                logger.error("The costs stay as they are: %s", plan.fault)
            else:
                self.measured = Measured.of(*plan.arrays)
        return self.measured != old
