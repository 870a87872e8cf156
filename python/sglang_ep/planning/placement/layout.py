"""The state that the placement searches work on: one layer's slots, and the load that they put on each rank."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_ep.planning.compiled import inlined, inner, lean
from sglang_ep.planning.split import EMPTY, Ints

Floats = NDArray[np.float64]

# What a move from another node counts as, beside 1 for a move within one.
_FAR = 2.5


class Problem(NamedTuple):
    """A domain is a run of ranks that experts cannot leave: a node if groups are kept, and otherwise all ranks.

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
    """An expert's load is split evenly over its replicas.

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


@inner
def prices(current: Ints, experts: int, ranks: int, node_size: int) -> NDArray[np.float32]:
    """current: [slots], or empty if there is none, which makes every price 0."""
    price = np.full((ranks, experts), _FAR if len(current) else 0, np.float32)
    width = len(current) // ranks
    for start in range(0, ranks, node_size):
        for slot in range(start * width, (start + node_size) * width):
            price[start, current[slot]] = 1
        for rank in range(start + 1, start + node_size):
            for expert in range(experts):
                price[rank, expert] = price[start, expert]
    for slot in range(len(current)):
        price[slot // width, current[slot]] = 0
    return price


@inner
def lay_out(problem: Problem, placement: Ints, domain: Ints) -> Layout:
    """placement: [slots], with EMPTY for a slot that is still to fill."""
    ranks, experts = problem.price.shape
    layout = Layout(
        np.full(len(placement), EMPTY),
        np.zeros(experts, np.int64),
        np.zeros(experts),
        domain,
        np.zeros(ranks),
        np.zeros((ranks, experts), np.int8),
        np.full(experts, EMPTY),
        np.full(len(placement), EMPTY),
    )
    for slot in range(len(placement)):
        put(problem, layout, slot, placement[slot])
    return layout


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


@inner
def summed_peaks(problem: Problem, layout: Layout) -> float:
    """The busiest rank's load, summed over the steps."""
    steps = problem.steps.shape[1]
    if steps == 1:
        return layout.load.max()
    peak, load = np.zeros(steps), np.empty(steps)
    for rank in range(len(layout.load)):
        load[:] = 0
        for expert in layout.expert[rank * problem.width : (rank + 1) * problem.width]:
            part = 1 / layout.replicas[expert]
            for step in range(steps):
                load[step] += part * problem.steps[expert, step]
        for step in range(steps):
            peak[step] = max(peak[step], load[step])
    return peak.sum()
