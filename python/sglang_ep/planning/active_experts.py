"""Choose which replicas to wake when each active expert costs its rank a read of the weights.

That problem is NP-hard, so this is a descent: one expert at a time is dealt out afresh over its holders.
"""

import numpy as np
from numba import njit

from sglang_ep.planning.flow import level
from sglang_ep.planning.split import EMPTY, Ints, Split, add_routes, is_replicated

_MAX_SWEEPS = 8


@njit(cache=True)
def _redeal(split: Split, expert: int, seats: Ints) -> None:
    """Put an expert on as few of its lightest holders as keeps the busiest rank lightest.

    seats: [ranks] scratch.
    """
    holders, routes = 0, 0
    seat = split.first[expert]
    while seat != EMPTY:
        routes += split.routes[seat]
        add_routes(split, seat, -split.routes[seat])
        place = holders
        while place > 0 and split.cost[seats[place - 1] // split.width] > split.cost[seat // split.width]:
            seats[place] = seats[place - 1]
            place -= 1
        seats[place] = seat
        holders += 1
        seat = split.following[seat]

    peak_without = split.cost.max()
    used = 1
    total = routes + split.cost[seats[0] // split.width] + split.expert_cost
    while used < holders and total > used * peak_without:
        entry = split.cost[seats[used] // split.width] + split.expert_cost
        if (entry + 1) * used > total:
            break
        total += entry
        used += 1
    for place in range(used):
        height = total // used + int(place < total % used)
        seat = seats[place]
        add_routes(split, seat, height - split.cost[seat // split.width] - split.expert_cost)


@njit(cache=True)
def balance(split: Split) -> Ints:
    """Lower the busiest rank's cost with the seats as they are. Returns `level`'s pools, [ranks]."""
    pool = level(split)
    if split.expert_cost == 0:
        return pool
    seats = np.empty(len(split.cost), np.int64)
    for _ in range(_MAX_SWEEPS):
        before = (split.cost.max(), split.cost.sum())
        for expert in range(len(split.first)):
            if is_replicated(split, expert):
                _redeal(split, expert, seats)
        pool = level(split)
        if (split.cost.max(), split.cost.sum()) >= before:
            break
    return pool
