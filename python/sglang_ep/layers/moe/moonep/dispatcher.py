"""MoonEP on the CPU: count, plan, prefetch, then send the routes where the plan has them."""

import numpy as np

from sglang_ep.kernels.cpu.routes import assign_routes, count_routes
from sglang_ep.layers.moe.dispatch import Dispatched, Routes, send_routes
from sglang_ep.layers.moe.ids import LogicalIds, RowAddresses
from sglang_ep.layers.moe.moonep.planner import BatchPlanner
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots
from sglang_ep.layers.moe.transport import Transport


class MoonEPDispatcher(BatchPlanner):
    def __init__(
        self, transport: Transport, slots: PrefetchSlots, *, tolerance: float, copy_cost: float, expert_cost: int = 0
    ) -> None:
        super().__init__(slots, tolerance=tolerance, copy_cost=copy_cost)
        self._transport, self._expert_cost = transport, expert_cost

    def dispatch(self, routes: Routes, placement: LogicalIds) -> Dispatched:
        rank = self._transport.rank
        reports = self._transport.all_gather(np.append(count_routes(routes.slots, len(placement)), self.stale))
        plan, held = self.plan(reports, placement, self._expert_cost)
        addresses = RowAddresses(assign_routes(routes.slots, placement, plan.sent_by(rank), held))
        return send_routes(self._transport, routes, addresses, LogicalIds(held[rank]))
