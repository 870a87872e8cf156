"""Plan every layer's prefetch slots from the recent steps, as `--moonep-plan ahead` does."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from sglang_ep.planning.slots import TRIAL_STEPS, choose_slots

# The fewest steps from one plan to the next.
PLAN_INTERVAL = 4
# The copies that one rank may receive behind one step.
COPIES_IN_PREFILL, COPIES_IN_DECODE = 32, 8
_LONGEST_HORIZON = 1024


@dataclass(kw_only=True)
class SlotPlanner:
    """Costs are in routes. A load that has lasted n steps is expected to last n more.

    nodes: a copy stays within one of this many. shared: a filled slot is copied again at every step.
    read_cost: what a slot that is in use costs its rank in each step.
    """

    tolerance: float
    copy_cost: float
    read_cost: float = 0
    nodes: int = 1
    shared: bool = False
    _recent: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=TRIAL_STEPS))
    _steps: int = 0
    _changed_at: dict[int, int] = field(default_factory=dict)

    def observe(self, load: np.ndarray, steps: int = 1) -> None:
        """load: [layers, experts] all ranks' routes in so many steps."""
        if load.any():
            self._recent.append(load / steps)
            self._steps += steps

    def plan(self, resident: np.ndarray, prefetched: np.ndarray) -> np.ndarray:
        """resident: [layers, ranks, m]; prefetched: [layers, ranks, B]. Returns the slots' new contents."""
        planned = np.array(prefetched, np.int64, order="C")
        if not self._recent:
            return planned
        node_size = resident.shape[1] // self.nodes
        for layer, steps in enumerate(np.ascontiguousarray(np.stack(self._recent, axis=1))):
            if self.shared:
                # Keeping an expert costs as much as changing it, and all ranks copy at once.
                slots, costs = np.full_like(planned[layer], -1), (0.0, float(self.copy_cost + self.read_cost))
            else:
                horizon = min(max(self._steps - self._changed_at.get(layer, 0), 1), _LONGEST_HORIZON)
                slots, costs = planned[layer], (self.copy_cost / horizon, float(self.read_cost))
            placed = np.ascontiguousarray(resident[layer], np.int64)
            planned[layer] = choose_slots(steps, placed, slots, node_size, slots.size, float(self.tolerance), *costs)
        return planned

    def changed(self, layers: np.ndarray) -> None:
        """These layers' slots have taken up a plan."""
        self._changed_at |= dict.fromkeys(layers.tolist(), self._steps)


def warm_up_slots() -> None:
    choose_slots(np.ones((1, 1)), np.zeros((1, 1), np.int64), np.full((1, 1), -1), 1, 1, 0.0, 0.0, 0.0)
