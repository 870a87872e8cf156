"""Bring the busiest ranks down to a ceiling, always by the change that does the most for the moves that it costs.

A change swaps two slots, or gives a spare replica's slot to another expert. Its gain is the fall in the ranks'
summed excess over the ceiling.
"""

from typing import NamedTuple

import numpy as np

from sglang_ep.jit import copy_into, highest, inlined, lean
from sglang_ep.planning.placement.layout import Floats, Layout, Options, Problem, change, offer, peak_of
from sglang_ep.planning.split import EMPTY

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
def descend(
    problem: Problem, layout: Layout, options: Options, ceiling: float, goal: float, breadth: int, scratch: Floats
) -> None:
    """Change the layout until its peak is at the goal, or no change helps.

    breadth: how many of the busiest ranks each change is sought on.
    """
    tried = scratch[2][: len(layout.load)]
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
            best = _best_swap(problem, layout, rank, ceiling, best, scratch)
            best = _best_replica(problem, layout, rank, ceiling, best, scratch)
        if best.slot == EMPTY:
            return
        change(problem, layout, best.slot, best.other, best.expert)


@lean
def _best_swap(problem: Problem, layout: Layout, rank: int, ceiling: float, best: Change, scratch: Floats) -> Change:
    width, price, own_load = problem.width, problem.price, layout.load[rank]
    start = rank // problem.domain_size * problem.domain_size
    share, cost = scratch[0], scratch[1]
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
def _best_replica(problem: Problem, layout: Layout, rank: int, ceiling: float, best: Change, scratch: Floats) -> Change:
    """Try another replica of one of the rank's experts on any rank, and any expert in one of its spare slots."""
    width, price = problem.width, problem.price
    start = rank // problem.domain_size * problem.domain_size * width
    relief, new_share = scratch[0], scratch[1]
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
