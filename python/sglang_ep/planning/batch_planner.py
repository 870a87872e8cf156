"""Plan one layer's batches in turn, as `moonep` does. A server and `sglang-ep simulate` both run this."""

import numpy as np

from sglang_ep.planning.step import StepPlan, plan_step

_LONGEST = 32


class CopyHorizon:
    """How many steps a copy can be expected to serve. An overload that has lasted n steps is expected to last n more.

    Lasting skew therefore gets its copy even when no single step repays it. Noise, which moves from rank to
    rank, does not. Each round of copies that fails to end an overload doubles the wait for the next, so that too
    few slots are not refilled for ever with whichever expert is hottest by chance.
    """

    def __init__(self, ranks: int, tolerance: float) -> None:
        self._streaks = [0] * ranks
        self._patience = 1
        self._tolerance = tolerance

    @property
    def steps(self) -> int:
        return min(max(max(self._streaks) // self._patience, 1), _LONGEST)

    def observe(self, rank_costs: np.ndarray, copied: bool) -> None:
        """rank_costs: [ranks] as computed."""
        costs = rank_costs.tolist()
        if not any(costs):
            return
        ceiling = max(sum(costs) * (1 + self._tolerance), sum(costs) + len(costs) - 1) / len(costs)
        if max(costs) <= ceiling:
            self._patience = 1
        elif copied:
            self._patience = min(2 * self._patience, _LONGEST)
        self._streaks = [
            streak + 1 if cost > ceiling and not copied else 0
            for streak, cost in zip(self._streaks, costs, strict=True)
        ]


class BatchPlanner:
    """prefetched: [ranks, B] the logical expert in each prefetch slot, -1 for empty."""

    def __init__(self, ranks: int, slots: int, *, nodes: int, tolerance: float, copy_cost: float) -> None:
        """copy_cost: what one copy costs, in routes. tolerance: `plan_step`'s."""
        self._nodes, self._tolerance, self._copy_cost = nodes, tolerance, copy_cost
        self._horizon = CopyHorizon(ranks, tolerance)
        self.prefetched = np.full((ranks, slots), -1)

    def empty_slots(self) -> None:
        self.prefetched = np.full_like(self.prefetched, -1)

    def plan(self, counts: np.ndarray, resident: np.ndarray, expert_cost: float) -> tuple[StepPlan, np.ndarray]:
        """The arguments are `plan_step`'s. Returns the plan, and [ranks, B] whether each slot needs a copy."""
        plan = plan_step(
            counts,
            resident,
            self.prefetched,
            tolerance=self._tolerance,
            copy_cost=self._copy_cost / self._horizon.steps,
            expert_cost=expert_cost,
            nodes=self._nodes,
        )
        copied, self.prefetched = plan.prefetched != self.prefetched, plan.prefetched
        costs = plan.routes.sum(axis=0) + expert_cost * np.count_nonzero(plan.routes, axis=0)
        self._horizon.observe(costs, bool(copied.any()))
        return plan, copied
