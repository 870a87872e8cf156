"""Change a placement only until the best split of its replicas' routes can even out the ranks.

Under a ceiling, a max-flow leaves some *excess* on ranks that no chain of replicas can relieve. Each change is the one
that removes the most of it for its moves: a swap of two slots, or a spare replica given to another expert.
"""

from typing import NamedTuple

import numpy as np

from sglang_ep.jit import cached, copy_into, highest, lean
from sglang_ep.planning.placement.layout import LEAST_COST, NONE, Floats, Options, Problem, keep_if_best
from sglang_ep.planning.split import (
    EMPTY,
    MEAN_ROUTES,
    Ints,
    Split,
    add_routes,
    best_split,
    drain_with,
    lower_peak,
    occupy,
    vacate,
)

_PLENTY = 4 * MEAN_ROUTES
# Changes are ranked by an estimate, and this many of the best are tried.
_TRIED = 16


class _Work(NamedTuple):
    """Working memory. holds: [ranks, experts]. routes, cost: the split's, to go back to after a trial.

    margin: [ranks] the room that a rank can reach; or, if it is stuck, minus the excess that can reach it.
    loss: [slots] the excess that giving up a spare replica would add, or -1 for an expert's only one.
    ranked: [changes, 3] the slot, the other slot or EMPTY, and the slot's new expert. demerit: [changes].
    """

    holds: np.ndarray
    routes: Ints
    cost: Ints
    stuck: np.ndarray
    trail: Ints
    margin: Ints
    loss: Ints
    ranked: Ints
    demerit: Floats


def search_for_split(problem: Problem, placement: Ints, ceiling: float, options: Options) -> float:
    """Change a placement until the split gets under the ceiling, and return the last peak.

    Each placement on the way is offered to `options`. The first must have no expert twice on a rank.
    """
    (ranks, experts), slots = problem.price.shape, len(placement)
    holds = np.zeros((ranks, experts), np.bool_)
    holds[problem.rank_of, placement] = True
    (routes, loss), (cost, margin) = np.empty((2, slots), np.int64), np.empty((2, ranks), np.int64)
    stuck, trail = np.empty(ranks, np.bool_), np.empty((ranks, 4), np.int64)
    work = _Work(holds, routes, cost, stuck, trail, margin, loss, np.empty((_TRIED, 3), np.int64), np.empty(_TRIED))
    split = best_split(placement.reshape(ranks, -1), problem.weight)
    return float(_search(problem, split, int(ceiling * MEAN_ROUTES), options, work))


@cached(nogil=True, error_model="numpy")
def _search(problem: Problem, split: Split, ceiling: int, options: Options, work: _Work) -> float:
    for _ in range(len(split.expert)):
        peak = split.cost[highest(split.cost)] / MEAN_ROUTES
        keep_if_best(problem, split.expert, peak, options)
        if not _change_best(problem, split, ceiling, work):
            break
        lower_peak(split)
    return peak


@lean
def _change_best(problem: Problem, split: Split, ceiling: int, work: _Work) -> bool:
    """Make the change that removes the most excess for its moves. Returns whether any change helps."""
    excess = _excess(split, ceiling, work)
    if not excess:
        return False
    copy_into(work.routes, split.routes)
    copy_into(work.cost, split.cost)
    _measure(split, ceiling, excess, work)
    _rank_changes(problem, split, work)
    best, best_merit = NONE, 0.0
    for index in range(len(work.demerit)):
        slot, other, expert = work.ranked[index, 0], work.ranked[index, 1], work.ranked[index, 2]
        if work.demerit[index] < 0:
            old, moves = split.expert[slot], _moves(problem, split, slot, other, expert)
            _change(split, slot, other, expert, work)
            gain = excess - _excess(split, ceiling, work)
            # The estimate decides between changes that gain the same.
            merit = gain / moves - 1e-3 * work.demerit[index]
            _change(split, slot, other, old, work)
            _restore(split, work)
            if gain > 0 and merit > best_merit:
                best, best_merit = index, merit
    if best != EMPTY:
        _change(split, work.ranked[best, 0], work.ranked[best, 1], work.ranked[best, 2], work)
    return best != EMPTY


@lean
def _excess(split: Split, ceiling: int, work: _Work) -> int:
    """Pass on all the routes that can be, mark the ranks that are stuck, and return the load above the ceiling."""
    for rank in range(len(split.cost)):
        work.stuck[rank] = False
    drain_with(split, ceiling, work.stuck, work.trail)
    excess = 0
    for cost in split.cost:
        excess += max(cost - ceiling, 0)
    return excess


@lean
def _restore(split: Split, work: _Work) -> None:
    copy_into(split.routes, work.routes)
    copy_into(split.cost, work.cost)


@lean
def _measure(split: Split, ceiling: int, excess: int, work: _Work) -> None:
    """Fill in the margins and losses, each by a trial."""
    for rank in range(len(split.cost)):
        work.margin[rank] = -1 if work.stuck[rank] else 1
    for rank in range(len(split.cost)):
        added = work.margin[rank] * _PLENTY
        split.cost[rank] += added
        work.margin[rank] = max(added, 0) - abs(_excess(split, ceiling, work) - excess)
        _restore(split, work)
    for slot in range(len(split.expert)):
        expert = split.expert[slot]
        work.loss[slot] = 0 if split.following[split.first[expert]] != EMPTY else -1
        if work.loss[slot] == 0 and split.routes[slot]:
            vacate(split, slot)
            work.loss[slot] = _excess(split, ceiling, work) - excess
            occupy(split, slot, expert)
            _restore(split, work)


@lean
def _rank_changes(problem: Problem, split: Split, work: _Work) -> None:
    """For each stuck rank and each slot elsewhere: its best swap, and the best expert to give it a replica of."""
    for index in range(len(work.demerit)):
        work.demerit[index] = 0
    for rank in range(len(split.cost)):
        relief, start = -work.margin[rank], rank // problem.domain_size * problem.domain_size * split.width
        for other in range(start, start + problem.domain_size * split.width if relief > 0 else start):
            room, holder, theirs = work.margin[split.rank[other]], split.rank[other], split.expert[other]
            swap, swap_merit, given, given_merit = NONE, 0.0, NONE, 0.0
            for slot in range(rank * split.width, (rank + 1) * split.width if room >= 0 else 0):
                expert, routes = split.expert[slot], split.routes[slot]
                if work.holds[holder, expert]:
                    continue
                shift = routes - split.routes[other]
                merit = (min(shift, relief) - max(shift - room, 0)) / _moves(problem, split, slot, other, theirs)
                if merit > swap_merit and not work.holds[rank, theirs]:
                    swap, swap_merit = slot, merit
                # What the slot computed goes elsewhere, which leaves its rank more room. A heavier expert is the
                # stronger link, for the changes after this one.
                gain = min(routes, relief, room + split.routes[other]) - work.loss[other] + routes / 64
                merit = gain / _moves(problem, split, other, NONE, expert)
                if merit > given_merit and work.loss[other] >= 0:
                    given, given_merit = expert, merit
            _keep(work, swap_merit, swap, other, theirs)
            _keep(work, given_merit, other, NONE, given)


@lean
def _keep(work: _Work, merit: float, slot: int, other: int, expert: int) -> None:
    worst = highest(work.demerit) if merit > 0 else 0
    if -merit < work.demerit[worst]:
        work.demerit[worst] = -merit
        work.ranked[worst, 0], work.ranked[worst, 1], work.ranked[worst, 2] = slot, other, expert


@lean
def _moves(problem: Problem, split: Split, slot: int, other: int, expert: int) -> float:
    price, old = problem.price, split.expert[slot]
    moves = price[split.rank[slot], expert] - price[split.rank[slot], old]
    if other != EMPTY:
        moves += price[split.rank[other], old] - price[split.rank[other], expert]
    return max(moves, LEAST_COST)


@lean
def _change(split: Split, slot: int, other: int, expert: int, work: _Work) -> None:
    """Give the slot to the expert. If that is the other slot's, the two exchange their experts and their routes."""
    old, routes = split.expert[slot], split.routes[slot]
    if other == EMPTY:
        _put(split, slot, expert, work)
        return
    taken = split.routes[other]
    add_routes(split, slot, -routes)
    add_routes(split, other, -taken)
    _put(split, slot, expert, work)
    _put(split, other, old, work)
    add_routes(split, slot, taken)
    add_routes(split, other, routes)


@lean
def _put(split: Split, slot: int, expert: int, work: _Work) -> None:
    work.holds[split.rank[slot], split.expert[slot]], work.holds[split.rank[slot], expert] = False, True
    vacate(split, slot)
    occupy(split, slot, expert)
