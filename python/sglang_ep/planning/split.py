"""The state that the per-step planner works on: how each expert's routes are split over its holders."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

Ints = NDArray[np.int64]
EMPTY = -1


class Split(NamedTuple):
    """A seat is one slot of one rank, resident or prefetch, numbered `rank * width + slot`.

    expert: [seats] the logical expert in each seat. EMPTY too where an earlier seat of the rank has it.
    routes: [seats] the routes computed there.
    cost: [ranks] routes, plus `expert_cost` for each seat that has any.
    first: [experts], following: [seats]: each expert's seats, as a linked list that ends with EMPTY.
    """

    expert: Ints
    routes: Ints
    cost: Ints
    first: Ints
    following: Ints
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
        width,
        expert_cost,
    )
    for rank in range(ranks):
        for slot in range(width):
            expert = held[rank, slot]
            # Seats are linked newest first, so a twin on this rank would be at the head.
            if expert != EMPTY and (split.first[expert] == EMPTY or split.first[expert] // width != rank):
                occupy(split, rank * width + slot, expert)
    return split


@njit(cache=True)
def clone(split: Split) -> Split:
    return Split(
        split.expert.copy(),
        split.routes.copy(),
        split.cost.copy(),
        split.first.copy(),
        split.following.copy(),
        split.width,
        split.expert_cost,
    )


@njit(cache=True, inline="always")
def add_routes(split: Split, seat: int, routes: int) -> None:
    """Give a seat more routes, or fewer if negative, and keep its rank's cost true."""
    before = split.routes[seat]
    split.routes[seat] = before + routes
    woken = int(before + routes > 0) - int(before > 0)
    split.cost[seat // split.width] += routes + woken * split.expert_cost


@njit(cache=True, inline="always")
def occupy(split: Split, seat: int, expert: int) -> None:
    split.expert[seat] = expert
    split.following[seat] = split.first[expert]
    split.first[expert] = seat


@njit(cache=True)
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
def nearest_seat(split: Split, expert: int, rank: int, node_size: int) -> int:
    """The expert's seat on this rank, else the lightest in its node, else the lightest anywhere."""
    best, best_key = EMPTY, (3, 0)
    seat = split.first[expert]
    while seat != EMPTY:
        holder = seat // split.width
        key = (distance(holder, rank, node_size), split.cost[holder])
        if key < best_key:
            best, best_key = seat, key
        seat = split.following[seat]
    return best


@njit(cache=True, inline="always")
def distance(rank: int, other: int, node_size: int) -> int:
    """0 for the same rank, 1 within a node, 2 across nodes."""
    return int(rank != other) + int(rank // node_size != other // node_size)


@njit(cache=True)
def nearest_split(counts: Ints, held: Ints, node_size: int, expert_cost: int) -> Split:
    """Every route at its nearest holder. counts: [ranks, experts]; held: [ranks, width]."""
    ranks, experts = counts.shape
    split = empty_split(held, experts, expert_cost)
    totals = counts.sum(axis=0)
    # Experts with one holder go first, so that "lightest" means something for the others.
    for expert in range(experts):
        if totals[expert] > 0 and not is_replicated(split, expert):
            add_routes(split, split.first[expert], totals[expert])
    for expert in range(experts):
        if is_replicated(split, expert):
            for rank in range(ranks):
                if counts[rank, expert] > 0:
                    add_routes(split, nearest_seat(split, expert, rank, node_size), counts[rank, expert])
    return split


@njit(cache=True, inline="always")
def is_replicated(split: Split, expert: int) -> bool:
    return split.first[expert] != EMPTY and split.following[split.first[expert]] != EMPTY


@njit(cache=True)
def route_table(split: Split) -> Ints:
    """[experts, ranks] how many routes each rank computes."""
    table = np.zeros((len(split.first), len(split.cost)), np.int64)
    for seat in range(len(split.expert)):
        if split.routes[seat] > 0:
            table[split.expert[seat], seat // split.width] = split.routes[seat]
    return table
