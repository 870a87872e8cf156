"""Plan one layer's batches in turn, as `--moonep-plan exact` does. A server and `sglang-ep simulate` both run this."""

import math
from typing import NamedTuple

import numpy as np

from sglang_ep.jit import cached, inner
from sglang_ep.planning.dispatch.local_split import first_rows
from sglang_ep.planning.exact.step import plan_checked_step, source_share
from sglang_ep.planning.split import EMPTY, Ints

_LONGEST = 32


class _State(NamedTuple):
    """`BatchPlanner`'s options and arrays, for its compiled functions. The arrays change in place."""

    prefetched: Ints
    horizon: Ints
    tolerance: float
    copy_cost: float
    node_size: int
    shared: bool


class BatchPlanner:
    """Plans one layer's batches, and remembers its slots and how long each overload has lasted.

    prefetched: [ranks, B] the logical expert in each prefetch slot, -1 for empty. It changes in place.
    """

    def __init__(
        self, ranks: int, slots: int, *, nodes: int, tolerance: float, copy_cost: float, shared: bool = False
    ) -> None:
        """Start with empty slots.

        copy_cost: what one copy costs, in routes. tolerance: `plan_step`'s. shared: no slot outlasts its batch.
        """
        self.prefetched = np.full((ranks, slots), EMPTY)
        options = float(tolerance), float(copy_cost), ranks // nodes, shared
        self._state = _State(self.prefetched, new_horizon(ranks), *options)

    def plan(self, counts: Ints, resident: Ints, expert_cost: float) -> tuple[Ints, Ints]:
        """The arguments are `plan_step`'s, and are not checked.

        Returns `plan_step`'s routes, and [ranks, B] the expert to copy into each slot, or -1.
        """
        counts, resident = (np.ascontiguousarray(array, np.int64) for array in (counts, resident))
        return _plan(self._state, counts, resident, math.ceil(expert_cost))

    def plan_for_rank(
        self, reports: Ints, resident: Ints, expert_cost: float, rank: int, runs: np.ndarray, totals: Ints
    ) -> Ints:
        """All that a rank does with a batch's counts, in one compiled call. Returns the experts to copy, as above.

        reports: [ranks, 1 + experts] each rank's padding routes, and its counts.
        runs: int32 [3, 1 + rows], to be filled. With this rank's routes sorted by expert, the first runs[1, 0] go to
        the row runs[0, 0], and so on. runs[2, 1:] has the routes that it sends to each row.
        totals: [3] the copies, the slots used without one, and the routes in slots. This adds to them.
        """
        return _plan_for_rank(self._state, reports, resident, math.ceil(expert_cost), rank, runs, totals)


def new_horizon(ranks: int) -> Ints:
    """The steps for which each rank has been overloaded; and last, how many of those count as one."""
    return np.append(np.zeros(ranks, np.int64), 1)


@cached()
def horizon_steps(horizon: Ints) -> int:
    """How many steps a copy can be expected to serve. An overload that has lasted n steps is expected to last n more.

    Lasting skew therefore gets its copy even when no single step repays it. Noise, which moves from rank to
    rank, does not.
    """
    return min(max(horizon[:-1].max() // horizon[-1], 1), _LONGEST)


@cached()
def observe(horizon: Ints, costs: Ints, copied: bool, tolerance: float) -> None:
    """Extend or end each rank's overload by one step.

    costs: [ranks] as computed. Each round of copies that fails to end an overload doubles the wait for the next,
    so that too few slots are not refilled for ever with whichever expert is hottest by chance.
    """
    total, ranks = costs.sum(), len(costs)
    if total == 0:
        return
    ceiling = max(total * (1 + tolerance), total + ranks - 1.0) / ranks
    if costs.max() <= ceiling:
        horizon[-1] = 1
    elif copied:
        horizon[-1] = min(2 * horizon[-1], _LONGEST)
    for rank in range(ranks):
        horizon[rank] = horizon[rank] + 1 if costs[rank] > ceiling and not copied else 0


@cached(nogil=True)
def _plan(state: _State, counts: Ints, resident: Ints, expert_cost: int) -> tuple[Ints, Ints]:
    prefetched, horizon, tolerance, copy_cost, node_size, shared = state
    if shared:
        prefetched.fill(EMPTY)
    cost = copy_cost if shared else copy_cost / horizon_steps(horizon)
    routes, slots = plan_checked_step(counts, resident, prefetched, tolerance, cost, expert_cost, node_size)
    wanted, costs, copied = np.full(prefetched.shape, EMPTY), np.zeros(len(counts), np.int64), False
    for rank in range(len(costs)):
        for slot in range(prefetched.shape[1]):
            if slots[rank, slot] != prefetched[rank, slot]:
                wanted[rank, slot] = prefetched[rank, slot] = slots[rank, slot]
                copied = True
    for expert in range(len(routes)):
        for rank in range(len(costs)):
            costs[rank] += routes[expert, rank] + expert_cost * (routes[expert, rank] > 0)
    observe(horizon, costs, copied, tolerance)
    return routes, wanted


@cached()
def _plan_for_rank(
    state: _State, reports: Ints, resident: Ints, expert_cost: int, rank: int, runs: np.ndarray, totals: Ints
) -> Ints:
    counts = _counts_in(reports)
    routes, wanted = _plan(state, counts, resident, expert_cost)
    held = np.hstack((resident, state.prefetched))
    row_of, share = first_rows(held, len(routes)), source_share(counts, routes, rank, state.node_size)

    runs.fill(0)
    runs[0, 0], runs[1, 0], run = EMPTY, reports[rank, 0], 1
    for expert in range(len(routes)):
        for target in range(len(held)):
            if routes[expert, target]:
                row = row_of[expert, target]
                runs[0, run], runs[1, run], runs[2, 1 + row] = row, share[expert, target], share[expert, target]
                run += 1
                slot = row % held.shape[1] - resident.shape[1]
                if slot >= 0:
                    totals[0 if wanted[target, slot] != EMPTY else 1] += 1
                    totals[2] += routes[expert, target]
    return wanted


@inner
def _counts_in(reports: Ints) -> Ints:
    """Numba's own copy of a slice is several times slower."""
    counts = np.empty((len(reports), reports.shape[1] - 1), np.int64)
    for rank in range(len(counts)):
        for expert in range(counts.shape[1]):
            counts[rank, expert] = reports[rank, 1 + expert]
    return counts


def warm_up_batches() -> None:
    planner, one = BatchPlanner(1, 1, nodes=1, tolerance=0, copy_cost=0), np.zeros((1, 1), np.int64)
    planner.plan_for_rank(np.ones((1, 2), np.int64), one, 0, 0, np.empty((3, 3), np.int32), np.zeros(3, np.int64))
