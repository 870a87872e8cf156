"""The state that the per-step planner works on: how each expert's routes are split over its holders."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_ep.jit import cached, inlined, lean

Ints = NDArray[np.int64]
EMPTY = -1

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


@lean
def vacate(split: Split, row: int) -> None:
    """Empty a prefetch row. Its routes go to another holder, which exists: the expert is resident."""
    expert = split.expert[row]
    if expert == EMPTY:
        return
    if split.first[expert] == row:
        split.first[expert] = split.following[row]
    else:
        before = split.first[expert]
        while split.following[before] != row:
            before = split.following[before]
        split.following[before] = split.following[row]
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
