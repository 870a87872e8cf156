"""Choose a server's prefetch slots: `plan_slots`, with a price for each copy."""

from dataclasses import dataclass

import numpy as np

from sglang_ep.planning.slots.plan import SlotCosts, choose_slots


@dataclass(frozen=True, kw_only=True)
class SlotPolicy:
    """When a copy into a prefetch slot repays its cost. Costs are in routes.

    copy_cost: of one copy within a node. far: how many times that a copy between nodes costs.
    read_cost: what a slot that is in use costs its rank in each step.
    within_node: no copy may leave its node. shared: a filled slot is copied again at every step.
    """

    tolerance: float
    copy_cost: float
    far: float = 1
    read_cost: float = 0
    nodes: int = 1
    within_node: bool = False
    shared: bool = False

    def plan(self, loads: np.ndarray, resident: np.ndarray, prefetched: np.ndarray, horizon: int) -> np.ndarray:
        """Return one layer's new slots, [ranks, B].

        loads: [windows, experts] the routes a step, of late. resident: [ranks, m]. prefetched: [ranks, B].
        horizon: the steps that a copy is expected to serve, unless the slots are shared.
        """
        loads, ranks = np.array(loads[loads.any(axis=1)], np.float64, order="C"), len(resident)
        if not len(loads):
            return prefetched
        # In a shared slot, keeping an expert costs as much as changing it.
        slots = np.array(np.full_like(prefetched, -1) if self.shared else prefetched, np.int64, order="C")
        copy, node_size = self.copy_cost / (1 if self.shared else horizon), ranks // self.nodes
        costs = SlotCosts(float(self.tolerance), float(copy), float(self.far), float(self.read_cost), node_size)
        layer = loads, np.array(resident, np.int64, order="C"), slots
        near, price = choose_slots(*layer, node_size, slots.size, costs)
        # The search ranks changes by their gain alone, so it is run with and without the dearer links.
        one_far_copy = copy * self.far * ranks / loads.sum(axis=1).mean()
        if self.within_node or self.nodes == 1 or 1 + one_far_copy >= price:
            return near
        anywhere, other_price = choose_slots(*layer, ranks, slots.size, costs)
        return anywhere if other_price < price else near


def warm_up_slots() -> None:
    SlotPolicy(tolerance=0, copy_cost=0).plan(np.ones((1, 1)), np.zeros((1, 1)), np.full((1, 1), -1), 1)
