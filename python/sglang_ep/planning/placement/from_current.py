"""Improve the placement that a layer has, in as few moves as can be found."""

import bisect

import numpy as np

from sglang_ep.jit import entry
from sglang_ep.planning.placement.descent import NARROW, descend
from sglang_ep.planning.placement.for_split import search_for_split
from sglang_ep.planning.placement.fresh import (
    CLOSE_ENOUGH,
    add_replicas,
    fresh_layout,
    lower_bounds,
    nearest_order,
    pack,
)
from sglang_ep.planning.placement.layout import (
    Floats,
    Layout,
    Options,
    Problem,
    Scratch,
    lay_out,
    new_layout,
    no_options,
    offer,
)
from sglang_ep.planning.split import EMPTY, Ints

# With a peak within this factor of the mean, the ranks count as level.
_LEVEL = 1.005
# Where moves count, each change is sought on this many of the busiest ranks, if they have many slots.
_BREADTH = 2
# With at most this many slots a rank, a descent that sticks is followed by an assignment.
FEW_SLOTS = 4
# It stops a little short of the tolerance, since the fresh plan that it is measured by is not quite the best.
_SLACK_USED = 0.8
# In an assignment: the moves that a rank's excess of a whole mean load is worth, and the cost of a pair that is barred.
_EXCESS_COST, _FORBIDDEN = 1e5, 1e9


def search_from(
    problem: Problem,
    current: Ints,
    domains: list[Ints],
    now: float,
    slack: float,
    thorough: bool,
    options: Options,
    scratch: Scratch,
) -> tuple[Layout, float]:
    """Search from the current placement. Returns the best layout found, and the peak that is good enough."""
    replicas, breadth = np.empty_like(domains[0]), min(_BREADTH, 1 + problem.width // 8)
    for domain in domains:
        mean, heaviest = _keep_replicas(problem, current, domain, replicas, scratch.floats)
        goal, layout = max(mean * max(slack, CLOSE_ENOUGH), heaviest * (1 + 1e-9)), new_layout(problem, domain)
        _repack(problem, layout, current, replicas, options, goal, goal, breadth, scratch)
    attainable = max(mean, heaviest)

    if layout.load.max() > (goal if thorough else max(goal, mean * _LEVEL)):
        # The descent is stuck above the bound. A fresh plan shows what is attainable, and with which replicas.
        free = problem._replace(steps=problem.weight.reshape(-1, 1), price=np.zeros_like(problem.price))
        fresh = fresh_layout(free, domain, no_options(free), scratch)
        attainable = min(fresh.load.max(), layout.load.max())
        goal = _good_enough(attainable, mean, slack)
        if layout.load.max() > goal and problem.width <= FEW_SLOTS:
            # Here even the last of the gain takes most of the moves.
            goal = attainable * slack**_SLACK_USED
            _keep_replicas(problem, current, domain, replicas, scratch.floats)
            counts = _fewest_changes(free, domain, replicas, fresh.replicas, goal, scratch)
            packed = _packed(problem, domain, current, counts, scratch).expert
            matched = new_layout(problem, domain)
            _adopt(problem, matched, _rematch(problem, packed, goal * (1 - 1e-9)), options)
            layout = min(layout, matched, key=lambda each: each.load.max())
        if layout.load.max() > goal:
            _repack(problem, layout, layout.expert.copy(), fresh.replicas, options, attainable, goal, NARROW, scratch)
        if layout.load.max() > goal:
            _adopt(problem, layout, nearest_order(problem, fresh.expert), options)
        return layout, max(goal, attainable * slack * (now <= attainable * slack))
    return layout, attainable * slack if now <= attainable * slack else _good_enough(attainable, mean, slack)


def search_with_split(
    problem: Problem, current: Ints, domains: list[Ints], slack: float, least: float, options: Options, scratch: Scratch
) -> tuple[float, float]:
    """Search from the current placement, judging each by the best split of its replicas' routes.

    least: a peak that is good enough, however far above the mean.
    Returns the lowest peak found under the best split, and the one that was aimed for.
    """
    replicas, lowest = np.empty_like(domains[0]), np.inf
    for domain in domains:
        mean, _ = _keep_replicas(problem, current, domain, replicas, scratch.floats)
        goal = max(mean * max(slack, CLOSE_ENOUGH), least)
        packed = _packed(problem, domain, current, replicas, scratch)
        if packed.holds.max() == 1:
            lowest = min(lowest, search_for_split(problem, packed.expert, goal, options))
    return lowest, goal


def _packed(problem: Problem, domain: Ints, placement: Ints, replicas: Ints, scratch: Scratch) -> Layout:
    layout = new_layout(problem, domain)
    _repack(problem, layout, placement, replicas, no_options(problem), np.inf, np.inf, NARROW, scratch)
    return layout


def _fewest_changes(free: Problem, domain: Ints, kept: Ints, best: Ints, ceiling: float, scratch: Scratch) -> Ints:
    """Replica counts between `kept` and `best`, as near the first as still pack under the ceiling."""

    def surest_first(more: Ints, fewer: Ints, sign: int) -> Ints:
        """The experts that gain or lose a replica, one entry for each: by domain, and then by the load of a replica."""
        changes = [(e, count) for e in np.flatnonzero(more > fewer).tolist() for count in range(fewer[e], more[e])]
        changes.sort(key=lambda change: (domain[change[0]], sign * free.weight[change[0]] / change[1]))
        return np.array([expert for expert, _ in changes], np.int64)

    takers, givers = surest_first(best, kept, -1), surest_first(kept, best, 1)
    order, empty = np.argsort(-(free.weight / kept)[takers], kind="stable"), np.full_like(free.rank_of, EMPTY)

    def counts(changes: int) -> Ints:
        gained, lost = (np.bincount(experts[order[:changes]], minlength=len(kept)) for experts in (takers, givers))
        return kept + gained - lost

    def packs(changes: int) -> bool:
        return bool(_packed(free, domain, empty, counts(changes), scratch).load.max() <= ceiling)

    return counts(bisect.bisect_left(range(len(order)), True, key=packs))


def _rematch(problem: Problem, placement: Ints, ceiling: float) -> Ints:
    """Return the same replicas in other slots: with the ranks under the ceiling if it can, and then in few moves.

    With few slots a rank, a swap that helps one rank mostly overloads the other, so the descent sticks. Here each rank
    keeps all its experts but one, and those are assigned to the ranks anew, which finds whole chains of swaps.
    """
    # Few plans come to this, and the import is slow.
    from scipy.optimize import linear_sum_assignment

    ranks, share = np.arange(len(problem.price)), problem.weight / np.bincount(placement)
    held, domain = placement.reshape(len(ranks), -1).copy(), ranks // problem.domain_size
    lowest, idle, turn = np.inf, 0, 0
    while idle < problem.width:
        # The lightest first; then the next, and so on.
        column = share[held].argsort(axis=1, kind="stable")[:, turn % problem.width]
        loose = held[ranks, column]
        excess = (share[held].sum(axis=1) - share[loose] - ceiling)[:, None] + share[loose]
        cost = problem.price[:, loose] + _EXCESS_COST * excess.clip(0)
        kept = np.zeros(problem.price.shape, np.bool_)
        kept[ranks[:, None], held] = True
        kept[ranks, loose] = False
        cost[kept[:, loose] | (domain[:, None] != domain)] = _FORBIDDEN
        _, chosen = linear_sum_assignment(cost)
        held[ranks, column], total = loose[chosen], cost[ranks, chosen].sum()
        total += problem.price[ranks[:, None], held].sum() - problem.price[ranks, loose[chosen]].sum()
        lowest, idle, turn = min(lowest, total), 0 if total < lowest * 0.98 - 1e-9 else idle + 1, turn + 1
    return held.ravel()


def warm_up_from_current() -> None:
    """Compile and import the parts that only a search that is stuck needs."""
    one, steps = np.zeros(1, np.int64), np.ones((1, 1))
    problem = Problem(steps[0], steps, np.zeros((1, 1), np.float32), one, 1, 1)
    _adopt(problem, new_layout(problem, one), nearest_order(problem, one), no_options(problem))
    _rematch(problem, one, 1.0)


def _good_enough(attainable: float, mean: float, slack: float) -> float:
    """Return the peak to aim for. Slack applies only near the mean, where the last gain takes many moves."""
    return attainable * (max(slack, CLOSE_ENOUGH) if attainable < mean * max(slack, _LEVEL) else 1 + 1e-9)


@entry
def _repack(
    problem: Problem,
    layout: Layout,
    placement: Ints,
    replicas: Ints,
    options: Options,
    ceiling: float,
    goal: float,
    breadth: int,
    scratch: Scratch,
) -> None:
    pack(problem, layout, placement, replicas, scratch)
    descend(problem, layout, options, ceiling, goal, breadth, scratch.floats)


@entry
def _adopt(problem: Problem, layout: Layout, placement: Ints, options: Options) -> None:
    lay_out(problem, layout, placement)
    offer(problem, layout, options)


@entry
def _keep_replicas(
    problem: Problem, current: Ints, domain: Ints, replicas: Ints, scratch: Floats
) -> tuple[float, float]:
    """Fill `replicas` with the present counts, less duplicates on a rank and replicas in the wrong domain.

    Returns the `lower_bounds`.
    """
    bounds, last_rank = lower_bounds(problem, domain, replicas, scratch), scratch[1]
    for expert in range(len(domain)):
        last_rank[expert], replicas[expert] = EMPTY, 1
    for slot in range(len(current)):
        rank, expert = slot // problem.width, current[slot]
        if domain[expert] == rank // problem.domain_size and last_rank[expert] != rank:
            replicas[expert] += last_rank[expert] != EMPTY
            last_rank[expert] = rank
    for own in range(len(problem.price) // problem.domain_size):
        excess = -problem.domain_size * problem.width
        for expert in range(len(domain)):
            excess += replicas[expert] * (domain[expert] == own)
        for _ in range(excess):
            lightest, least = 0, np.inf
            for expert in range(len(domain)):
                need = problem.weight[expert] / (replicas[expert] - 1)
                if domain[expert] == own and replicas[expert] > 1 and need < least:
                    lightest, least = expert, need
            replicas[lightest] -= 1
    add_replicas(problem, domain, replicas, scratch)
    return bounds
