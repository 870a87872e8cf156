"""One layer's slots and the load that they put on each rank, and the descent that evens that load out."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from sglang_ep.jit import copy_into, highest, inlined, lean
from sglang_ep.planning.split import EMPTY, Ints, unlink

Floats = NDArray[np.float64]

# EMPTY, as a type that does not make Numba compile a function again for that one value.
NONE = cast(int, np.int64(EMPTY))


class Problem(NamedTuple):
    """One layer's load, and what its moves cost.

    A domain is a run of ranks that experts cannot leave: a node if groups are kept, and otherwise all ranks.
    weight: [experts] the load, scaled so that the mean rank has 1. steps: [experts, steps] the same, by step.
    price: [ranks, experts] what it costs to have an expert on a rank; 0 where it is now. rank_of: [slots].
    floats, ints: [3, slots] working memory, since the compiled searches make no array.
    """

    weight: Floats
    steps: Floats
    price: NDArray[np.float32]
    rank_of: Ints
    width: int
    domain_size: int
    floats: Floats
    ints: Ints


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


def new_layout(problem: Problem, domain: Ints) -> Layout:
    """Allocate a layout. Its arrays mean nothing until `lay_out` has filled them."""
    (ranks, experts), slots = problem.price.shape, len(problem.rank_of)
    (expert, following), (replicas, first) = np.empty((2, slots), np.int64), np.empty((2, experts), np.int64)
    holds = np.empty((ranks, experts), np.int8)
    return Layout(expert, replicas, np.empty(experts), domain, np.empty(ranks), holds, first, following)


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
        unlink(layout.first, layout.following, old, slot)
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


class Options(NamedTuple):
    """The best placement that a layer's search has found for each number of moves.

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
    score = summed_peaks(problem, layout, options.by_step)
    keep_if_best(problem, layout.expert, score, options)
    return score


@inlined
def keep_if_best(problem: Problem, placement: Ints, score: float, options: Options) -> None:
    moves = 0
    for slot in range(len(placement)):
        moves += problem.price[problem.rank_of[slot], placement[slot]] > 0
    if score < options.score[moves]:
        options.score[moves] = score
        copy_into(options.placement[moves], placement)


# Bring the busiest ranks down to a ceiling, always by the change that does the most for the moves that it costs.
#
# A change swaps two slots, or gives a spare replica's slot to another expert. Its gain is the fall in the ranks'
# summed excess over the ceiling.


# A change that adds no move still counts as this many, or the search would keep picking such changes for tiny gains.
LEAST_COST = 0.5
_LEAST_GAIN = 1e-12
# Excess is counted as x * (x + this). The square puts the busiest rank first; the rest makes a small excess count.
_LINEAR_WEIGHT = 0.1
# Moving a replica counts as this many extra moves, since dispatch uses replicas to shift load between ranks.
_REPLICA_PENALTY = 0.4
# Changes that do not lower the peak may allow a later one that does, but seldom after this many in a row.
_PATIENCE = 6
# A `breadth` of 1. Given a literal 1, Numba would compile `descend` a second time.
NARROW = np.int64(1)


class Change(NamedTuple):
    """A swap of `slot` with `other`; or, if `other` is EMPTY, `slot` given to `expert`. merit: its gain a move."""

    merit: float
    slot: int
    other: int
    expert: int


@inlined
def _excess(load: float, ceiling: float) -> float:
    over = max(load - ceiling, 0.0)
    return over * (over + _LINEAR_WEIGHT)


@lean
def descend(problem: Problem, layout: Layout, options: Options, ceiling: float, goal: float, breadth: int) -> None:
    """Change the layout until its peak is at the goal, or no change helps.

    breadth: how many of the busiest ranks each change is sought on.
    """
    tried = problem.floats[2][: len(layout.load)]
    lowest, idle = np.inf, 0
    for _ in range(8 * len(layout.expert)):
        offer(problem, layout, options)
        peak, tied = peak_of(layout), 0
        for load in layout.load:
            tied += load > peak - 1e-9
        lowest, idle = min(lowest, peak), 0 if peak < lowest - 1e-9 else idle + 1
        if peak <= goal or idle > _PATIENCE + tied:
            return
        copy_into(tried, layout.load)
        best = Change(_LEAST_GAIN, EMPTY, EMPTY, EMPTY)
        for attempt in range(breadth + _PATIENCE):
            rank = highest(tried)
            if tried[rank] <= ceiling or (attempt >= breadth and best.slot != EMPTY):
                break
            tried[rank] = 0
            best = _best_swap(problem, layout, rank, ceiling, best)
            best = _best_replica(problem, layout, rank, ceiling, best)
        if best.slot == EMPTY:
            return
        change(problem, layout, best.slot, best.other, best.expert)


@lean
def _best_swap(problem: Problem, layout: Layout, rank: int, ceiling: float, best: Change) -> Change:
    width, price, own_load = problem.width, problem.price, layout.load[rank]
    start = rank // problem.domain_size * problem.domain_size
    share, cost = problem.floats[0], problem.floats[1]
    for other_rank in range(start, start + problem.domain_size):
        gap, load = own_load - layout.load[other_rank], layout.load[other_rank]
        before = _excess(own_load, ceiling) + _excess(load, ceiling)
        # No swap with this rank can do more than level the two.
        most = before - 2 * _excess(load + gap / 2, ceiling)
        if gap <= 0 or most <= best.merit * LEAST_COST:
            continue
        cheapest = np.inf
        for index in range(width):
            expert = layout.expert[other_rank * width + index]
            share[index] = np.inf if layout.holds[rank, expert] else layout.share[expert]
            cost[index] = price[rank, expert] - price[other_rank, expert] + _replica_penalty(layout, expert)
            cheapest = min(cheapest, cost[index])
        for slot in range(rank * width, (rank + 1) * width):
            expert = layout.expert[slot]
            if layout.holds[other_rank, expert]:
                continue
            own_share = layout.share[expert]
            own_cost = price[other_rank, expert] - price[rank, expert] + _replica_penalty(layout, expert)
            if most <= best.merit * (own_cost + cheapest):
                continue
            for index in range(width):
                shift = own_share - share[index]
                # A shift the wrong way, or past level, gains nothing. Testing for it first would be slower.
                gain = before - _excess(own_load - shift, ceiling) - _excess(load + shift, ceiling)
                moves = max(own_cost + cost[index], LEAST_COST)
                if gain > best.merit * moves:
                    best = Change(gain / moves, slot, other_rank * width + index, EMPTY)
    return best


@inlined
def _replica_penalty(layout: Layout, expert: int) -> float:
    return _REPLICA_PENALTY if layout.replicas[expert] > 1 else 0.0


@lean
def _best_replica(problem: Problem, layout: Layout, rank: int, ceiling: float, best: Change) -> Change:
    """Try another replica of one of the rank's experts on any rank, and any expert in one of its spare slots."""
    width, price = problem.width, problem.price
    start = rank // problem.domain_size * problem.domain_size * width
    relief, new_share = problem.floats[0], problem.floats[1]
    for expert in range(len(layout.replicas)):
        relief[expert] = np.nan
    most_relief = 0.0
    for slot in range(rank * width, (rank + 1) * width):
        most_relief = max(most_relief, _others_gain(problem, layout, layout.expert[slot], EMPTY, 1, ceiling))
    for slot in range(start, start + problem.domain_size * width):
        old, holder = layout.expert[slot], problem.rank_of[slot]
        if layout.replicas[old] == 1:
            continue
        load = layout.load[holder] - layout.share[old]
        freed = _excess(layout.load[holder], ceiling) + _others_gain(problem, layout, old, slot, -1, ceiling)
        if holder != rank and freed + most_relief <= best.merit * LEAST_COST:
            continue
        for index in range(len(layout.replicas) if holder == rank else width):
            new = index if holder == rank else layout.expert[rank * width + index]
            if np.isnan(relief[new]):
                relief[new] = _others_gain(problem, layout, new, EMPTY, 1, ceiling)
                new_share[new] = problem.weight[new] / (layout.replicas[new] + 1)
            # This adds up the two experts' effects, which is exact unless they share a rank.
            gain = freed + relief[new] - _excess(load + new_share[new], ceiling)
            if gain > best.merit * LEAST_COST and not layout.holds[holder, new]:
                moves = max(price[holder, new] - price[holder, old] + _REPLICA_PENALTY, LEAST_COST)
                if gain > best.merit * moves and layout.domain[new] == layout.domain[old]:
                    gain += _shared_gain(problem, layout, slot, new, ceiling)
                    if gain > best.merit * moves:
                        best = Change(gain / moves, slot, EMPTY, new)
    return best


@inlined
def _shift(problem: Problem, layout: Layout, expert: int, more: int) -> float:
    """Return the change in each replica's load if the expert had `more` replicas."""
    return problem.weight[expert] / (layout.replicas[expert] + more) - layout.share[expert]


@inlined
def _others_gain(problem: Problem, layout: Layout, expert: int, but: int, more: int, ceiling: float) -> float:
    gain, shift, slot = 0.0, _shift(problem, layout, expert, more), layout.first[expert]
    while slot != EMPTY:
        if slot != but:
            load = layout.load[problem.rank_of[slot]]
            gain += _excess(load, ceiling) - _excess(load + shift, ceiling)
        slot = layout.following[slot]
    return gain


@inlined
def _shared_gain(problem: Problem, layout: Layout, given: int, new: int, ceiling: float) -> float:
    """Return the correction to a change's gain for the ranks that hold both its old and its new expert."""
    old = layout.expert[given]
    up, down = _shift(problem, layout, old, -1), _shift(problem, layout, new, 1)
    gain, slot = 0.0, layout.first[old]
    while slot != EMPTY:
        if layout.holds[problem.rank_of[slot], new]:
            load = layout.load[problem.rank_of[slot]]
            gain += _excess(load + up, ceiling) + _excess(load + down, ceiling)
            gain -= _excess(load, ceiling) + _excess(load + up + down, ceiling)
        slot = layout.following[slot]
    return gain
