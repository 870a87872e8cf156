"""How each expert's routes are split over the ranks that hold it, and how to even those ranks out."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_ep.jit import cached, inlined, lean

Ints = NDArray[np.int64]
EMPTY = -1
# Loads that are not whole are scaled to this many routes a rank, so that the max-flow can work in whole numbers.
MEAN_ROUTES = 2**20

_PARTS = 4


class Split(NamedTuple):
    """A row is a rank's place for one expert, resident or prefetched. Rank r has `width` rows, from r * width on.

    expert: [rows] the logical expert in each row. EMPTY too where an earlier row of the rank has it.
    routes: [rows] the routes computed there.
    cost: [ranks] routes, plus `expert_cost` for each row that has any.
    first: [experts], following: [rows]: each expert's rows, as a linked list that ends with EMPTY.
    rank: [rows] each row's rank, stored to save a division.
    """

    expert: Ints
    routes: Ints
    cost: Ints
    first: Ints
    following: Ints
    rank: Ints
    width: int
    expert_cost: int


@cached()
def empty_split(held: Ints, experts: int, expert_cost: int) -> Split:
    """A split with no routes yet. held: [ranks, width] logical ids, EMPTY for a free slot."""
    ranks, width = held.shape
    split = Split(
        np.full(ranks * width, EMPTY),
        np.zeros(ranks * width, np.int64),
        np.zeros(ranks, np.int64),
        np.full(experts, EMPTY),
        np.full(ranks * width, EMPTY),
        np.empty(ranks * width, np.int64),
        width,
        expert_cost,
    )
    _fill_rows(split, held)
    return split


@lean
def _fill_rows(split: Split, held: Ints) -> None:
    ranks, width = held.shape
    for rank in range(ranks):
        for slot in range(width):
            expert, split.rank[rank * width + slot] = held[rank, slot], rank
            # Rows are linked newest first, so if this rank already has the expert, it is at the head of the list.
            if expert != EMPTY and (split.first[expert] == EMPTY or split.rank[split.first[expert]] != rank):
                occupy(split, rank * width + slot, expert)


@cached()
def clone(split: Split) -> Split:
    return Split(
        split.expert.copy(),
        split.routes.copy(),
        split.cost.copy(),
        split.first.copy(),
        split.following.copy(),
        split.rank,
        split.width,
        split.expert_cost,
    )


@inlined
def add_routes(split: Split, row: int, routes: int) -> None:
    """Give a row more routes, or fewer if negative, and update its rank's cost."""
    before = split.routes[row]
    split.routes[row] = before + routes
    activated = int(before + routes > 0) - int(before > 0)
    split.cost[split.rank[row]] += routes + activated * split.expert_cost


@inlined
def occupy(split: Split, row: int, expert: int) -> None:
    split.expert[row] = expert
    split.following[row] = split.first[expert]
    split.first[expert] = row


@inlined
def unlink(first: Ints, following: Ints, expert: int, row: int) -> None:
    """Take a row out of its expert's linked list."""
    if first[expert] == row:
        first[expert] = following[row]
    else:
        before = first[expert]
        while following[before] != row:
            before = following[before]
        following[before] = following[row]


@lean
def vacate(split: Split, row: int) -> None:
    """Empty a prefetch row. Its routes go to another holder, which exists: the expert is resident."""
    expert = split.expert[row]
    if expert == EMPTY:
        return
    unlink(split.first, split.following, expert, row)
    split.expert[row] = EMPTY
    routes = split.routes[row]
    if routes > 0:
        add_routes(split, row, -routes)
        add_routes(split, split.first[expert], routes)


@cached()
def column_sums(counts: Ints) -> Ints:
    """Add up all ranks' counts, [experts]. Numba's own `sum(axis=0)` is several times slower."""
    totals = np.zeros(counts.shape[1], np.int64)
    for rank in range(len(counts)):
        for expert in range(len(totals)):
            totals[expert] += counts[rank, expert]
    return totals


@inlined
def _lightest_row(split: Split, expert: int, first_rank: int, last_rank: int) -> int:
    """The expert's row on the lightest of these ranks, or EMPTY if none of them has it."""
    best, row = EMPTY, split.first[expert]
    while row != EMPTY:
        rank = split.rank[row]
        if first_rank <= rank < last_rank and (best == EMPTY or split.cost[rank] < split.cost[split.rank[best]]):
            best = row
        row = split.following[row]
    return best


@cached()
def nearest_split(counts: Ints, held: Ints, node_size: int, expert_cost: int) -> Split:
    """Every route on its own rank if it can be, else on its node's lightest holder, else on the lightest anywhere.

    counts: [ranks, experts]; held: [ranks, width].
    """
    split = empty_split(held, counts.shape[1], expert_cost)
    _assign_nearest(split, counts, column_sums(counts), node_size)
    return split


@lean
def _assign_nearest(split: Split, counts: Ints, totals: Ints, node_size: int) -> None:
    ranks, experts = counts.shape
    # Experts with one holder have no choice. They go first, so that the others can avoid the ranks that they load.
    for expert in range(experts):
        if totals[expert] > 0 and not is_replicated(split, expert):
            add_routes(split, split.first[expert], totals[expert])
    for expert in range(experts):
        if not is_replicated(split, expert):
            continue
        for start in range(0, ranks, node_size):
            others, row = 0, split.first[expert]
            for rank in range(start, start + node_size):
                others += counts[rank, expert]
            while row != EMPTY:
                if start <= split.rank[row] < start + node_size:
                    add_routes(split, row, counts[split.rank[row], expert])
                    others -= counts[split.rank[row], expert]
                row = split.following[row]
            # Routes from ranks that lack the expert go in a few parts, so that one holder does not get them all.
            for parts in range(_PARTS, 0, -1):
                row = _lightest_row(split, expert, start, start + node_size)
                add_routes(split, _lightest_row(split, expert, 0, ranks) if row == EMPTY else row, others // parts)
                others -= others // parts


@inlined
def is_replicated(split: Split, expert: int) -> bool:
    return split.first[expert] != EMPTY and split.following[split.first[expert]] != EMPTY


@cached()
def route_table(split: Split) -> Ints:
    """Return the routes that each rank computes for each expert, [experts, ranks]."""
    table = np.zeros((len(split.first), len(split.cost)), np.int64)
    for row in range(len(split.expert)):
        if split.routes[row] > 0:
            table[split.expert[row], split.rank[row]] = split.routes[row]
    return table


# Even out ranks by passing routes along chains of replicas: a max-flow on the graph of rows.
#
# With no `expert_cost` the result is exact. With one, routes move only between rows that already have some.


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
def best_split(held: Ints, load: NDArray[np.float64]) -> Split:
    """Split a load so that the busiest rank is lightest. load: [experts], of which the mean rank has 1."""
    split = empty_split(held, len(load), 0)
    for expert in range(len(load)):
        if load[expert] > 0:
            add_routes(split, split.first[expert], int(load[expert] * MEAN_ROUTES))
    lower_peak(split)
    return split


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
