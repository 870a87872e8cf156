"""The state that the per-step planner works on: how each expert's routes are split over its holders."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from sglang_ep.planning.compiled import inlined, lean

Ints = NDArray[np.int64]
EMPTY = -1

_PARTS = 4


class Split(NamedTuple):
    """A seat is one slot of one rank, resident or prefetch, numbered `rank * width + slot`.

    expert: [seats] the logical expert in each seat. EMPTY too where an earlier seat of the rank has it.
    routes: [seats] the routes computed there.
    cost: [ranks] routes, plus `expert_cost` for each seat that has any.
    first: [experts], following: [seats]: each expert's seats, as a linked list that ends with EMPTY.
    rank: [seats] each one's, which saves a division.
    """

    expert: Ints
    routes: Ints
    cost: Ints
    first: Ints
    following: Ints
    rank: Ints
    width: int
    expert_cost: int


@njit(cache=True)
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
    _seat_all(split, held)
    return split


@lean
def _seat_all(split: Split, held: Ints) -> None:
    ranks, width = held.shape
    for rank in range(ranks):
        for slot in range(width):
            expert, split.rank[rank * width + slot] = held[rank, slot], rank
            # Seats are linked newest first, so a twin on this rank would be at the head.
            if expert != EMPTY and (split.first[expert] == EMPTY or split.rank[split.first[expert]] != rank):
                occupy(split, rank * width + slot, expert)


@njit(cache=True)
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
def add_routes(split: Split, seat: int, routes: int) -> None:
    """Give a seat more routes, or fewer if negative, and keep its rank's cost true."""
    before = split.routes[seat]
    split.routes[seat] = before + routes
    woken = int(before + routes > 0) - int(before > 0)
    split.cost[split.rank[seat]] += routes + woken * split.expert_cost


@inlined
def occupy(split: Split, seat: int, expert: int) -> None:
    split.expert[seat] = expert
    split.following[seat] = split.first[expert]
    split.first[expert] = seat


@lean
def vacate(split: Split, seat: int) -> None:
    """Empty a prefetch seat. Its routes go to another holder, which exists: the expert is resident."""
    expert = split.expert[seat]
    if expert == EMPTY:
        return
    if split.first[expert] == seat:
        split.first[expert] = split.following[seat]
    else:
        before = split.first[expert]
        while split.following[before] != seat:
            before = split.following[before]
        split.following[before] = split.following[seat]
    split.expert[seat] = EMPTY
    routes = split.routes[seat]
    if routes > 0:
        add_routes(split, seat, -routes)
        add_routes(split, split.first[expert], routes)


@njit(cache=True)
def column_sums(counts: Ints) -> Ints:
    """Numba's own `sum(axis=0)` is several times slower."""
    totals = np.zeros(counts.shape[1], np.int64)
    for rank in range(len(counts)):
        for expert in range(len(totals)):
            totals[expert] += counts[rank, expert]
    return totals


@inlined
def _lightest_seat(split: Split, expert: int, first_rank: int, last_rank: int) -> int:
    """The expert's on the lightest of these ranks, or EMPTY."""
    best, seat = EMPTY, split.first[expert]
    while seat != EMPTY:
        rank = split.rank[seat]
        if first_rank <= rank < last_rank and (best == EMPTY or split.cost[rank] < split.cost[split.rank[best]]):
            best = seat
        seat = split.following[seat]
    return best


@njit(cache=True)
def nearest_split(counts: Ints, held: Ints, node_size: int, expert_cost: int) -> Split:
    """Every route on its own rank if it can be, else on its node's lightest holder, else on the lightest anywhere.

    counts: [ranks, experts]; held: [ranks, width].
    """
    split = empty_split(held, counts.shape[1], expert_cost)
    _deal_nearest(split, counts, column_sums(counts), node_size)
    return split


@lean
def _deal_nearest(split: Split, counts: Ints, totals: Ints, node_size: int) -> None:
    ranks, experts = counts.shape
    # Experts with one holder go first, so that "lightest" means something for the others.
    for expert in range(experts):
        if totals[expert] > 0 and not is_replicated(split, expert):
            add_routes(split, split.first[expert], totals[expert])
    for expert in range(experts):
        if not is_replicated(split, expert):
            continue
        for start in range(0, ranks, node_size):
            others, seat = 0, split.first[expert]
            for rank in range(start, start + node_size):
                others += counts[rank, expert]
            while seat != EMPTY:
                if start <= split.rank[seat] < start + node_size:
                    add_routes(split, seat, counts[split.rank[seat], expert])
                    others -= counts[split.rank[seat], expert]
                seat = split.following[seat]
            # In a few parts, so that they spread.
            for parts in range(_PARTS, 0, -1):
                seat = _lightest_seat(split, expert, start, start + node_size)
                add_routes(split, _lightest_seat(split, expert, 0, ranks) if seat == EMPTY else seat, others // parts)
                others -= others // parts


@inlined
def is_replicated(split: Split, expert: int) -> bool:
    return split.first[expert] != EMPTY and split.following[split.first[expert]] != EMPTY


@njit(cache=True)
def route_table(split: Split) -> Ints:
    """[experts, ranks] how many routes each rank computes."""
    table = np.zeros((len(split.first), len(split.cost)), np.int64)
    for seat in range(len(split.expert)):
        if split.routes[seat] > 0:
            table[split.expert[seat], split.rank[seat]] = split.routes[seat]
    return table
