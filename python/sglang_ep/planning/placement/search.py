"""One layer's search, which leaves a choice of placements: the more moves, the better the balance.

Its parts are compiled apart, so that a first plan waits only for those that it uses.
"""

import bisect
from typing import NamedTuple

import numpy as np

from sglang_ep.jit import entry
from sglang_ep.planning.placement.for_split import search_for_split
from sglang_ep.planning.placement.fresh import CLOSE_ENOUGH, add_replicas, fresh_layout, lower_bounds, pack
from sglang_ep.planning.placement.layout import Floats, Layout, Options, Problem, descend, new_layout, no_options
from sglang_ep.planning.placement.steps import fitted_and_scored, separate
from sglang_ep.planning.split import EMPTY, MEAN_ROUTES, Ints, best_split
from sglang_ep.planning.traffic.moves import move_prices

# What a move from another node counts as, beside 1 for a move within one.
_FAR = 2.5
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


class Request(NamedTuple):
    """The arguments of `plan_placement`, checked. groups: 0 if they may be split."""

    experts: int
    slots: int
    ranks: int
    nodes: int
    groups: int
    tolerance: float
    max_moves: float
    split: bool


class Found(NamedTuple):
    """A layer's best placement for each number of moves. Peaks are summed over the steps, in mean ranks' loads.

    moves: rising. peaks: falling. placements: [options, slots]. enough: the peak that is good enough.
    now: that of the current placement.
    """

    moves: Ints
    peaks: Floats
    placements: np.ndarray
    enough: float
    now: float


def search_layer(request: Request, steps: np.ndarray, mean_load: float, current: Ints, thorough: bool) -> Found:
    """steps: [steps, experts]. current: [slots], or empty. thorough: go on if the descent sticks near the mean."""
    fitted, scored = fitted_and_scored(steps, mean_load)
    problem = _problem(request, scored, current)
    domains = _assignments(problem.weight, current, request.groups, request.nodes)
    options, slack, goal, now = no_options(problem), 1 / (1 - request.tolerance), 0.0, np.inf
    search = _FromCurrent(problem, current, domains, slack, thorough, options)
    if request.split:
        now = best_split(current.reshape(request.ranks, -1), problem.weight).cost.max() / MEAN_ROUTES
        goal = search.for_split(now)
    elif len(current):
        by_slot = (scored / np.bincount(current)[:, None])[current]
        now = by_slot.reshape(request.ranks, problem.width, -1).sum(axis=1).max(axis=0).sum()
        layout, goal = search.for_even_shares(now)
    else:
        layout = fresh_layout(problem, domains[-1], options)
    if scored.shape[1] > 1:
        separate(problem, layout, options, fitted)
        goal = options.score.min() * slack

    kept = np.flatnonzero(options.score < np.minimum.accumulate(np.append(np.inf, options.score[:-1])))
    return Found(kept, options.score[kept], options.placement[kept], goal, now)


def _problem(request: Request, steps: Floats, current: Ints) -> Problem:
    experts, slots, ranks, nodes, groups = request[:5]
    price = move_prices(current, ranks, nodes, experts, 1, _FAR) if len(current) else np.zeros((ranks, experts))
    width, domain_size = slots // ranks, ranks // nodes if groups else ranks
    rank_of, memory = np.arange(slots) // width, (np.empty((3, slots)), np.empty((3, slots), np.int64))
    return Problem(steps.sum(axis=1), steps, price.astype(np.float32), rank_of, width, domain_size, *memory)


class _FromCurrent(NamedTuple):
    """Improves the placement that a layer has, in as few moves as can be found, and offers each one to `options`.

    domains: from `_assignments`. slack: the factor by which a peak may exceed the best, to save moves.
    """

    problem: Problem
    current: Ints
    domains: list[Ints]
    slack: float
    thorough: bool
    options: Options

    def for_even_shares(self, now: float) -> tuple[Layout, float]:
        """Return the best layout found, and the peak that is good enough. now: that of the current placement."""
        problem, current, domains, slack, thorough, options = self
        replicas, breadth = np.empty_like(domains[0]), min(_BREADTH, 1 + problem.width // 8)
        for domain in domains:
            mean, heaviest = _keep_replicas(problem, current, domain, replicas)
            goal = max(mean * max(slack, CLOSE_ENOUGH), heaviest * (1 + 1e-9))
            layout = _repacked(problem, domain, current, replicas, options, goal, goal, breadth)
        attainable = max(mean, heaviest)
        if layout.load.max() <= (goal if thorough else max(goal, mean * _LEVEL)):
            return layout, attainable * slack if now <= attainable * slack else _good_enough(attainable, mean, slack)

        # The descent is stuck above the bound. A fresh plan shows what is attainable, and with which replicas.
        free = problem._replace(steps=problem.weight.reshape(-1, 1), price=np.zeros_like(problem.price))
        fresh = fresh_layout(free, domain, no_options(free))
        attainable = min(fresh.load.max(), layout.load.max())
        goal = _good_enough(attainable, mean, slack)
        if layout.load.max() > goal and problem.width <= FEW_SLOTS:
            # Here even the last of the gain takes most of the moves.
            goal = attainable * slack**_SLACK_USED
            counts = _fewest_changes(free, domain, replicas, fresh.replicas, goal)
            matched = _rematch(problem, _repacked(problem, domain, current, counts).expert, goal * (1 - 1e-9))
            layout = min(layout, _repacked(problem, domain, matched, counts, options), key=lambda each: each.load.max())
        if layout.load.max() > goal:
            layout = _repacked(problem, domain, layout.expert, fresh.replicas, options, attainable, goal)
        if layout.load.max() > goal:
            layout = _repacked(problem, domain, _nearest_order(problem, fresh.expert), fresh.replicas, options)
        return layout, max(goal, attainable * slack * (now <= attainable * slack))

    def for_split(self, now: float) -> float:
        """Judge each placement by the best split of its replicas' routes. Returns the peak that is good enough."""
        problem, current, domains, slack, _, options = self
        # What even shares reach, a split reaches too. With few slots, that shows what there is to aim for.
        least = self.for_even_shares(now)[1] if problem.width <= FEW_SLOTS else 0
        replicas, lowest = np.empty_like(domains[0]), np.inf
        for domain in domains:
            mean, _ = _keep_replicas(problem, current, domain, replicas)
            goal = max(mean * max(slack, CLOSE_ENOUGH), least)
            packed = _repacked(problem, domain, current, replicas)
            if packed.holds.max() == 1:
                lowest = min(lowest, search_for_split(problem, packed.expert, goal, options))
        return goal if lowest <= goal or least else min(self.for_even_shares(now)[1], lowest * slack)


def _good_enough(attainable: float, mean: float, slack: float) -> float:
    """Return the peak to aim for. Slack applies only near the mean, where the last gain takes many moves."""
    return attainable * (max(slack, CLOSE_ENOUGH) if attainable < mean * max(slack, _LEVEL) else 1 + 1e-9)


def _repacked(
    problem: Problem,
    domain: Ints,
    placement: Ints,
    replicas: Ints,
    options: Options | None = None,
    ceiling: float = np.inf,
    goal: float = np.inf,
    breadth: int = 1,
) -> Layout:
    """`pack` a new layout, and `descend` from it if there is a goal."""
    layout = new_layout(problem, domain)
    _repack(problem, layout, placement, replicas, options or no_options(problem), (ceiling, goal, breadth))
    return layout


@entry
def _repack(
    problem: Problem, layout: Layout, placement: Ints, replicas: Ints, options: Options, aim: tuple[float, float, int]
) -> None:
    """aim: the ceiling, goal and breadth of the descent."""
    pack(problem, layout, placement, replicas)
    descend(problem, layout, options, *aim)


@entry
def _keep_replicas(problem: Problem, current: Ints, domain: Ints, replicas: Ints) -> tuple[float, float]:
    """Fill `replicas` with the present counts, less duplicates on a rank and replicas in the wrong domain.

    Returns the `lower_bounds`.
    """
    bounds, last_rank = lower_bounds(problem, domain, replicas), problem.floats[1]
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
    add_replicas(problem, domain, replicas)
    return bounds


def _fewest_changes(free: Problem, domain: Ints, kept: Ints, best: Ints, ceiling: float) -> Ints:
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
        return bool(_repacked(free, domain, empty, counts(changes)).load.max() <= ceiling)

    return counts(bisect.bisect_left(range(len(order)), True, key=packs))


def _rematch(problem: Problem, placement: Ints, ceiling: float) -> Ints:
    """Return the same replicas in other slots: with the ranks under the ceiling if it can, and then in few moves.

    With few slots a rank, a swap that helps one rank mostly overloads the other, so the descent sticks. Here each rank
    keeps all its experts but one, and those are assigned to the ranks anew, which finds whole chains of swaps.
    """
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
        chosen = _cheapest(cost)
        held[ranks, column], total = loose[chosen], cost[ranks, chosen].sum()
        total += problem.price[ranks[:, None], held].sum() - problem.price[ranks, loose[chosen]].sum()
        lowest, idle, turn = min(lowest, total), 0 if total < lowest * 0.98 - 1e-9 else idle + 1, turn + 1
    return held.ravel()


def _nearest_order(problem: Problem, placement: Ints) -> Ints:
    """Permute the ranks within each domain, so that each gets a set of experts that it already has much of."""
    ranks, sets = len(problem.price), placement.reshape(len(problem.price), -1)
    domain = np.arange(ranks) // problem.domain_size
    return sets[_cheapest(np.where(domain[:, None] == domain, problem.price[:, sets].sum(axis=2), np.inf))].ravel()


def _cheapest(cost: np.ndarray) -> Ints:
    """Assign a column to each row, for the least total cost."""
    # Few plans come to this, and the import is slow.
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(cost)[1]


# Which node each expert group lives on. Every node has the same number of groups.


def _assignments(weight: Floats, current: Ints, groups: int, nodes: int) -> list[Ints]:
    """List ways to give each expert a node, each [experts]. The first moves least; later ones balance better."""
    if not groups:
        return [np.zeros(len(weight), np.int64)]
    size = len(weight) // groups
    load = weight.reshape(groups, size).sum(axis=1)
    present = np.zeros((groups, nodes))
    np.add.at(present, (current // size, np.arange(nodes).repeat(len(current) // nodes)), 1)

    greedy, totals, room = np.empty(groups, np.int64), np.zeros(nodes), np.full(nodes, groups // nodes)
    for group in np.argsort(-load, kind="stable"):
        greedy[group] = node = np.where(room > 0, totals, np.inf).argmin()
        totals[node] += load[group]
        room[node] -= 1
    while _swap(load, greedy):
        pass
    if not len(current):
        return [np.repeat(greedy, size)]

    # Each group's node is the one that has most of its slots, as far as the nodes have room.
    home = _cheapest(-present.repeat(groups // nodes, axis=1)) // (groups // nodes)
    found = [np.repeat(home, size)]
    while _swap(load, home):
        found.append(np.repeat(home, size))
    if np.bincount(greedy, load).max() < np.bincount(home, load).max():
        together = np.zeros((nodes, nodes))
        np.add.at(together, greedy, present)
        found.append(np.repeat(_cheapest(-together)[greedy], size))
    return found


def _swap(load: Floats, home: Ints) -> bool:
    """Make the swap of two groups that relieves the busiest node most. Returns whether there was one."""
    totals = np.bincount(home, load)
    busiest = totals.argmax()
    givers, takers = np.flatnonzero(home == busiest), np.flatnonzero(home != busiest)
    shifts = load[givers, None] - load[takers]
    peaks = np.maximum(totals[busiest] - shifts, totals[home[takers]] + shifts)
    if peaks.min() >= totals[busiest] * (1 - 1e-9):
        return False
    giver, taker = divmod(int(peaks.argmin()), len(takers))
    home[givers[giver]], home[takers[taker]] = home[takers[taker]], busiest
    return True
