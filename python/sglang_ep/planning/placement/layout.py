"""The state that the placement searches work on: one layer's slots, and the load that they put on each rank."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from sglang_ep.jit import highest, inlined, lean
from sglang_ep.planning.split import EMPTY, Ints

Floats = NDArray[np.float64]

# What a move from another node counts as, beside 1 for a move within one.
_FAR = 2.5


class Problem(NamedTuple):
    """One layer's load, and what its moves cost.

    A domain is a run of ranks that experts cannot leave: a node if groups are kept, and otherwise all ranks.
    weight: [experts] the load, scaled so that the mean rank has 1. steps: [experts, steps] the same, by step.
    price: [ranks, experts] what it costs to have an expert on a rank; 0 where it is now. rank_of: [slots].
    """

    weight: Floats
    steps: Floats
    price: NDArray[np.float32]
    rank_of: Ints
    width: int
    domain_size: int


class Layout(NamedTuple):
    """A placement being searched, with each expert's load split evenly over its replicas.

    expert: [slots]. replicas, share, domain: [experts]. load: [ranks]. holds: [ranks, experts] how many times.
    first: [experts], following: [slots]: each expert's slots, as a linked list that ends with EMPTY.
    """

    expert: Ints
    replicas: Ints
    share: Floats
    domain: Ints
    load: Floats
    holds: NDArray[np.int8]
    first: Ints
    following: Ints


class Scratch(NamedTuple):
    """Working memory, since the compiled searches make no array. floats, ints: [rows, slots or more]."""

    floats: Floats
    ints: Ints


# EMPTY, as a type that does not make Numba compile a function again for that one value.
NONE = cast(int, np.int64(EMPTY))


def prices(current: Ints, experts: int, ranks: int, node_size: int) -> NDArray[np.float32]:
    """Price each expert on each rank, in moves. current: [slots], or empty for none, which makes every price 0."""
    if not len(current):
        return np.zeros((ranks, experts), np.float32)
    rank_of = np.arange(ranks).repeat(len(current) // ranks)
    by_node = np.full((ranks // node_size, experts), _FAR, np.float32)
    by_node[rank_of // node_size, current] = 1
    price = by_node.repeat(node_size, axis=0)
    price[rank_of, current] = 0
    return price


def new_layout(problem: Problem, domain: Ints) -> Layout:
    """Allocate a layout. Its arrays mean nothing until `lay_out` has filled them."""
    (ranks, experts), slots = problem.price.shape, len(problem.rank_of)
    (expert, following), (replicas, first) = np.empty((2, slots), np.int64), np.empty((2, experts), np.int64)
    holds = np.empty((ranks, experts), np.int8)
    return Layout(expert, replicas, np.empty(experts), domain, np.empty(ranks), holds, first, following)


def new_scratch(slots: int) -> Scratch:
    return Scratch(np.empty((3, slots)), np.empty((3, slots), np.int64))


@lean
def lay_out(problem: Problem, layout: Layout, placement: Ints) -> None:
    """Fill the layout from a placement, [slots], which has EMPTY for an open slot and is not the layout's own."""
    for expert in range(len(layout.replicas)):
        layout.replicas[expert], layout.share[expert], layout.first[expert] = 0, 0, EMPTY
    for rank in range(len(layout.load)):
        layout.load[rank] = 0
        for expert in range(len(layout.replicas)):
            layout.holds[rank, expert] = 0
    for slot in range(len(placement)):
        layout.expert[slot] = layout.following[slot] = EMPTY
        put(problem, layout, slot, placement[slot])


@lean
def put(problem: Problem, layout: Layout, slot: int, expert: int) -> None:
    """Replace what the slot holds, and update the loads. The old or the new expert may be EMPTY."""
    rank, old = problem.rank_of[slot], layout.expert[slot]
    if old != EMPTY:
        _spread(problem, layout, old, -1.0)
        if layout.first[old] == slot:
            layout.first[old] = layout.following[slot]
        else:
            before = layout.first[old]
            while layout.following[before] != slot:
                before = layout.following[before]
            layout.following[before] = layout.following[slot]
        layout.replicas[old] -= 1
        layout.holds[rank, old] -= 1
        _spread(problem, layout, old, 1.0)
    layout.expert[slot] = expert
    if expert != EMPTY:
        _spread(problem, layout, expert, -1.0)
        layout.following[slot], layout.first[expert] = layout.first[expert], slot
        layout.replicas[expert] += 1
        layout.holds[rank, expert] += 1
        _spread(problem, layout, expert, 1.0)


@inlined
def _spread(problem: Problem, layout: Layout, expert: int, sign: float) -> None:
    layout.share[expert] = problem.weight[expert] / max(layout.replicas[expert], 1)
    slot = layout.first[expert]
    while slot != EMPTY:
        layout.load[problem.rank_of[slot]] += sign * layout.share[expert]
        slot = layout.following[slot]


@lean
def change(problem: Problem, layout: Layout, slot: int, other: int, expert: int) -> None:
    """Swap two slots, or, if `other` is EMPTY, give the first to `expert`."""
    if other != EMPTY:
        expert = layout.expert[other]
        put(problem, layout, other, layout.expert[slot])
    put(problem, layout, slot, expert)


@inlined
def peak_of(layout: Layout) -> float:
    return layout.load[highest(layout.load)]


@lean
def summed_peaks(problem: Problem, layout: Layout, by_step: Floats) -> float:
    """The busiest rank's load, summed over the steps. by_step: [2, steps] working memory."""
    steps = problem.steps.shape[1]
    if steps == 1:
        return peak_of(layout)
    peak, load, total = by_step[0], by_step[1], 0.0
    for step in range(steps):
        peak[step] = load[step] = 0
    for rank in range(len(layout.load)):
        for slot in range(rank * problem.width, (rank + 1) * problem.width):
            expert = layout.expert[slot]
            part = 1 / layout.replicas[expert]
            for step in range(steps):
                load[step] += part * problem.steps[expert, step]
        for step in range(steps):
            peak[step], load[step] = max(peak[step], load[step]), 0
    for step in range(steps):
        total += peak[step]
    return total


# The best placement that a layer's search has found for each number of moves.


class Options(NamedTuple):
    """The best placement for each number of moves.

    score: [slots + 1] the summed peaks, by moves; inf where there is none. placement: [slots + 1, slots].
    by_step: [2, steps] working memory.
    """

    score: Floats
    placement: NDArray[np.int32]
    by_step: Floats


def no_options(problem: Problem) -> Options:
    slots, steps = len(problem.rank_of), problem.steps.shape[1]
    return Options(np.full(slots + 1, np.inf), np.empty((slots + 1, slots), np.int32), np.empty((2, steps)))


@lean
def offer(problem: Problem, layout: Layout, options: Options) -> float:
    """Keep the layout if it is the best so far for its number of moves. Returns its score."""
    moves = 0
    for rank in range(len(layout.load)):
        for slot in range(rank * problem.width, (rank + 1) * problem.width):
            moves += problem.price[rank, layout.expert[slot]] > 0
    score = summed_peaks(problem, layout, options.by_step)
    if score < options.score[moves]:
        options.score[moves] = score
        for slot in range(len(layout.expert)):
            options.placement[moves, slot] = layout.expert[slot]
    return score
