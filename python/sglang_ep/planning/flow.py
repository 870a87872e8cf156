"""Even out ranks by passing routes along chains of replicas: a max-flow on the graph of rows.

With no `expert_cost` the result is exact. With one, routes move only between rows that already have some.
"""

import numpy as np
from numpy.typing import NDArray

from sglang_ep.jit import cached, lean
from sglang_ep.planning.split import EMPTY, Ints, Split, add_routes


@lean
def _search(split: Split, source: int, ceiling: int, closed: NDArray[np.bool_], trail: Ints) -> int:
    """Walk breadth-first from `source` until a rank is below the ceiling. Returns how many were reached.

    trail: [reached, 4] is filled with each rank, its parent's index here, and the rows that give and take.
    The ranks reached are marked in `closed`, which the walk never enters.
    """
    trail[0, 0] = source
    closed[source] = True
    done, reached = 0, 1
    while done < reached:
        rank = trail[done, 0]
        for giver in range(rank * split.width, (rank + 1) * split.width):
            taker = split.first[split.expert[giver]] if split.routes[giver] > 0 else EMPTY
            if taker == giver:
                taker = split.following[taker]
            while taker != EMPTY:
                other = split.rank[taker]
                if not closed[other] and (split.expert_cost == 0 or split.routes[taker] > 0):
                    closed[other] = True
                    trail[reached, 0], trail[reached, 1] = other, done
                    trail[reached, 2], trail[reached, 3] = giver, taker
                    reached += 1
                    if split.cost[other] < ceiling:
                        return reached
                taker = split.following[taker]
        done += 1
    return reached


@cached()
def drain(split: Split, ceiling: int, closed: NDArray[np.bool_]) -> None:
    """Bring the ranks that are not `closed` down to the ceiling, moving no more routes than that takes.

    closed: [ranks]. Afterwards it also marks the ranks still above the ceiling and all that they reach.
    """
    drain_with(split, ceiling, closed, np.empty((len(split.cost), 4), np.int64))


@lean
def drain_with(split: Split, ceiling: int, closed: NDArray[np.bool_], trail: Ints) -> None:
    """`drain`, in working memory of [ranks, 4]."""
    for source in range(len(split.cost)):
        while not closed[source] and split.cost[source] > ceiling:
            reached = _search(split, source, ceiling, closed, trail)
            room = ceiling - split.cost[trail[reached - 1, 0]]
            if room <= 0:
                break
            for hop in range(reached):
                closed[trail[hop, 0]] = False
            routes = min(room, split.cost[source] - ceiling)
            hop = reached - 1
            while hop > 0:
                routes = min(routes, split.routes[trail[hop, 2]])
                hop = trail[hop, 1]
            hop = reached - 1
            while hop > 0:
                add_routes(split, trail[hop, 3], routes)
                add_routes(split, trail[hop, 2], -routes)
                hop = trail[hop, 1]


@cached()
def lower_peak(split: Split) -> None:
    """Make the busiest rank as light as can be, and leave the others uneven: half the work of `level`.

    Aims for the mean. Ranks that cannot get down to it can at best reach their own mean, so that is the next aim.
    """
    ranks = len(split.cost)
    stuck, closed, trail = np.ones(ranks, np.bool_), np.empty(ranks, np.bool_), np.empty((ranks, 4), np.int64)
    size, total = ranks, split.cost.sum()
    while size:
        for rank in range(ranks):
            closed[rank] = not stuck[rank]
        drain_with(split, -(-total // size), closed, trail)
        size, total = 0, 0
        for rank in range(ranks):
            stuck[rank] &= closed[rank]
            size += stuck[rank]
            total += stuck[rank] * split.cost[rank]


@cached()
def level(split: Split) -> Ints:
    """Make the busiest rank as light as can be, then the next, and so on.

    Aims for the mean. The ranks that cannot get down to it, and the rest, are then levelled as separate pools.
    Returns [ranks] pool labels: the ranks of a pool end up equally loaded, to within rounding.
    """
    ranks = len(split.cost)
    pool = np.zeros(ranks, np.int64)
    closed = np.empty(ranks, np.bool_)
    current, pools = 0, 1
    while current < pools:
        size, total = 0, 0
        for rank in range(ranks):
            closed[rank] = pool[rank] != current
            if not closed[rank]:
                size += 1
                total += split.cost[rank]
        stuck = 0
        if size > 1:
            drain(split, -(-total // size), closed)
            for rank in range(ranks):
                if closed[rank] and pool[rank] == current:
                    pool[rank] = pools
                    stuck += 1
        if stuck > 0:
            pools += 1
        else:
            current += 1
    return pool
