"""Choose which replicas to wake when each active expert costs its rank a read of the weights.

That problem is NP-hard, so this is a descent from two starts: the split as it stands, and a greedy deal.
"""

import numpy as np
from numba import njit

from sglang_ep.planning.compiled import lean
from sglang_ep.planning.flow import level
from sglang_ep.planning.split import EMPTY, Ints, Split, add_routes, clone, is_replicated

_MAX_SWEEPS = 8


@lean
def _take_back(split: Split, expert: int) -> int:
    routes = 0
    seat = split.first[expert]
    while seat != EMPTY:
        routes += split.routes[seat]
        add_routes(split, seat, -split.routes[seat])
        seat = split.following[seat]
    return routes


@lean
def _deal(split: Split, expert: int, routes: int, ceiling: int, seats: Ints) -> None:
    """Put routes on as few of the expert's lightest holders as stay under the ceiling, or come closest to it.

    seats: [ranks] scratch.
    """
    holders = 0
    seat = split.first[expert]
    while seat != EMPTY:
        place = holders
        while place > 0 and split.cost[split.rank[seats[place - 1]]] > split.cost[split.rank[seat]]:
            seats[place] = seats[place - 1]
            place -= 1
        seats[place] = seat
        holders += 1
        seat = split.following[seat]

    used = 1
    total = routes + split.cost[split.rank[seats[0]]] + split.expert_cost
    while used < holders and total > used * ceiling:
        entry = split.cost[split.rank[seats[used]]] + split.expert_cost
        if (entry + 1) * used > total:
            break
        total += entry
        used += 1
    for place in range(used):
        height = total // used + int(place < total % used)
        seat = seats[place]
        add_routes(split, seat, height - split.cost[split.rank[seat]] - split.expert_cost)


@njit(cache=True)
def _deal_afresh(split: Split, seats: Ints) -> None:
    """Take back every replicated expert, and deal them out again, the largest first."""
    routes = np.zeros(len(split.first), np.int64)
    for expert in range(len(routes)):
        if is_replicated(split, expert):
            routes[expert] = _take_back(split, expert)
    mean = -(-(split.cost.sum() + routes.sum() + (routes > 0).sum() * split.expert_cost) // len(split.cost))
    while routes.max() > 0:
        largest = routes.argmax()
        _deal(split, largest, routes[largest], max(mean, split.cost.max()), seats)
        routes[largest] = 0


@njit(cache=True)
def _descend(split: Split, seats: Ints) -> tuple[int, int]:
    """Deal one expert at a time again, while that helps. Returns the peak cost and the total."""
    for _ in range(_MAX_SWEEPS):
        before = (split.cost.max(), split.cost.sum())
        level(split)
        for expert in range(len(split.first)):
            if is_replicated(split, expert):
                routes = _take_back(split, expert)
                _deal(split, expert, routes, split.cost.max(), seats)
        if (split.cost.max(), split.cost.sum()) >= before:
            break
    return split.cost.max(), split.cost.sum()


@njit(cache=True)
def balance(split: Split) -> Ints:
    """Lower the busiest rank's cost with the seats as they are. Returns `level`'s pools, [ranks]."""
    if split.expert_cost > 0:
        seats = np.empty(len(split.cost), np.int64)
        fresh = clone(split)
        _deal_afresh(fresh, seats)
        if _descend(fresh, seats) < _descend(split, seats):
            for seat in range(len(split.routes)):
                add_routes(split, seat, fresh.routes[seat] - split.routes[seat])
    return level(split)
