"""Choose which replicas get routes, when each one that gets any costs its rank a read of the weights.

That problem is NP-hard, so this is a local search from two starts: the given split, and a greedy one.
"""

import numpy as np

from sglang_ep.jit import cached, lean
from sglang_ep.planning.flow import level
from sglang_ep.planning.split import EMPTY, Ints, Split, add_routes, clone, is_replicated

_MAX_SWEEPS = 8


@lean
def _unassign(split: Split, expert: int) -> int:
    routes = 0
    row = split.first[expert]
    while row != EMPTY:
        routes += split.routes[row]
        add_routes(split, row, -split.routes[row])
        row = split.following[row]
    return routes


@lean
def _assign(split: Split, expert: int, routes: int, ceiling: int, rows: Ints) -> None:
    """Put routes on as few of the expert's lightest holders as stay under the ceiling, or come closest to it.

    rows: [ranks] scratch.
    """
    holders = 0
    row = split.first[expert]
    while row != EMPTY:
        place = holders
        while place > 0 and split.cost[split.rank[rows[place - 1]]] > split.cost[split.rank[row]]:
            rows[place] = rows[place - 1]
            place -= 1
        rows[place] = row
        holders += 1
        row = split.following[row]

    used = 1
    total = routes + split.cost[split.rank[rows[0]]] + split.expert_cost
    while used < holders and total > used * ceiling:
        entry = split.cost[split.rank[rows[used]]] + split.expert_cost
        if (entry + 1) * used > total:
            break
        total += entry
        used += 1
    for place in range(used):
        height = total // used + int(place < total % used)
        row = rows[place]
        add_routes(split, row, height - split.cost[split.rank[row]] - split.expert_cost)


@cached()
def _reassign_all(split: Split, rows: Ints) -> None:
    """Assign the routes of every replicated expert again, the expert with the most routes first."""
    routes = np.zeros(len(split.first), np.int64)
    for expert in range(len(routes)):
        if is_replicated(split, expert):
            routes[expert] = _unassign(split, expert)
    mean = -(-(split.cost.sum() + routes.sum() + (routes > 0).sum() * split.expert_cost) // len(split.cost))
    while routes.max() > 0:
        largest = routes.argmax()
        _assign(split, largest, routes[largest], max(mean, split.cost.max()), rows)
        routes[largest] = 0


@cached()
def _descend(split: Split, rows: Ints) -> tuple[int, int]:
    """Reassign one expert's routes at a time, while that helps. Returns the peak cost and the total."""
    for _ in range(_MAX_SWEEPS):
        before = (split.cost.max(), split.cost.sum())
        level(split)
        for expert in range(len(split.first)):
            if is_replicated(split, expert):
                routes = _unassign(split, expert)
                _assign(split, expert, routes, split.cost.max(), rows)
        if (split.cost.max(), split.cost.sum()) >= before:
            break
    return split.cost.max(), split.cost.sum()


@cached()
def balance(split: Split) -> Ints:
    """Lower the busiest rank's cost without copying any expert. Returns `level`'s pools, [ranks]."""
    if split.expert_cost > 0:
        rows = np.empty(len(split.cost), np.int64)
        fresh = clone(split)
        _reassign_all(fresh, rows)
        if _descend(fresh, rows) < _descend(split, rows):
            for row in range(len(split.routes)):
                add_routes(split, row, fresh.routes[row] - split.routes[row])
    return level(split)
