"""One layer's search, which leaves a choice of placements: the more moves, the better the balance."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from sglang_ep.planning.compiled import inner
from sglang_ep.planning.placement.descent import NARROW, descend
from sglang_ep.planning.placement.fresh import CLOSE_ENOUGH, fresh_layout, lower_bounds, nearest_order
from sglang_ep.planning.placement.groups import assignments
from sglang_ep.planning.placement.layout import Floats, Layout, Problem, lay_out, prices, summed_peaks
from sglang_ep.planning.placement.options import Options, no_options, offer
from sglang_ep.planning.placement.packing import greedy_replicas, pack
from sglang_ep.planning.placement.step_peaks import products, separate
from sglang_ep.planning.split import EMPTY, Ints

# With a peak within this factor of the mean, the ranks count as level.
_LEVEL = 1.005
# Where moves count, each change is sought on this many of the busiest ranks, if they have many slots.
_BREADTH = 2


@njit(cache=True, nogil=True)
def search_layer(
    fitted: Floats,
    scored: Floats,
    current: Ints,
    slots: int,
    ranks: int,
    nodes: int,
    groups: int,
    tolerance: float,
    thorough: bool,
) -> tuple[Ints, Floats, NDArray[np.int32], float, float]:
    """fitted, scored: [experts, steps] with the same totals, scaled so that the mean rank has 1 in all.

    current: [slots], or empty. groups: 0 if they may be split. thorough: go on if the descent sticks near the mean.
    Returns the options' moves, rising; their summed peaks, falling; their placements, [options, slots]; the summed
    peak that is good enough; and that of `current`.
    """
    weight, width, domain_size = scored.sum(axis=1), slots // ranks, ranks // nodes if groups else ranks
    price = prices(current, len(weight), ranks, ranks // nodes)
    problem = Problem(weight, scored, price, np.arange(slots) // width, width, domain_size)
    domains = assignments(weight, current, groups, nodes) if groups else [np.zeros(len(weight), np.int64)]
    options, slack, goal, now = no_options(slots), 1 / (1 - tolerance), 0.0, np.inf
    if len(current):
        now = summed_peaks(problem, lay_out(problem, current, domains[0]))
        layout, goal = _from_current(problem, current, domains, now, slack, thorough, options)
    else:
        layout = fresh_layout(problem, domains[-1], options)
    if scored.shape[1] > 1:
        separate(problem, layout, options, products(fitted))
        goal = options.score.min() * slack

    lowest, kept = np.inf, np.zeros(slots + 1, np.bool_)
    for moves, score in enumerate(options.score):
        kept[moves], lowest = score < lowest, min(lowest, score)
    return np.flatnonzero(kept), options.score[kept], options.placement[kept], goal, now


@inner
def _from_current(
    problem: Problem, current: Ints, domains: list[Ints], now: float, slack: float, thorough: bool, options: Options
) -> tuple[Layout, float]:
    """Returns the best layout found, and the peak that is good enough."""
    for domain in domains:
        mean, heaviest = lower_bounds(problem, domain)
        goal = max(mean * max(slack, CLOSE_ENOUGH), heaviest * (1 + 1e-9))
        layout = pack(problem, current, domain, _replicas_kept(problem, current, domain))
        descend(problem, layout, options, goal, goal, min(_BREADTH, 1 + problem.width // 8))
    attainable = max(mean, heaviest)

    if layout.load.max() > (goal if thorough else max(goal, mean * _LEVEL)):
        # The descent is stuck above the bound. A fresh plan shows what is attainable, and with which replicas.
        weight, _, price, rank_of, width, domain_size = problem
        free = Problem(weight, weight.reshape(-1, 1), np.zeros_like(price), rank_of, width, domain_size)
        fresh = fresh_layout(free, domain, no_options(len(current)))
        attainable = min(fresh.load.max(), layout.load.max())
        goal = _good_enough(attainable, mean, slack)
        if layout.load.max() > goal:
            layout = pack(problem, layout.expert, domain, fresh.replicas)
            descend(problem, layout, options, attainable, goal, NARROW)
        if layout.load.max() > goal:
            layout = lay_out(problem, nearest_order(problem, fresh.expert), domain)
            offer(problem, layout, options)
    return layout, attainable * slack if now <= attainable * slack else _good_enough(attainable, mean, slack)


@inner
def _good_enough(attainable: float, mean: float, slack: float) -> float:
    """Slack applies only near the mean, where the last gain takes many moves. A higher peak takes few to reach."""
    return attainable * (max(slack, CLOSE_ENOUGH) if attainable < mean * max(slack, _LEVEL) else 1 + 1e-9)


@inner
def _replicas_kept(problem: Problem, current: Ints, domain: Ints) -> Ints:
    """[experts] the present counts, changed only to drop duplicates on a rank and replicas in the wrong domain."""
    replicas, last_rank = np.zeros_like(domain), np.full(len(domain), EMPTY)
    for slot, expert in enumerate(current):
        rank = slot // problem.width
        if domain[expert] == rank // problem.domain_size and last_rank[expert] != rank:
            replicas[expert] += 1
            last_rank[expert] = rank
    replicas = np.maximum(replicas, 1)
    for own in range(len(problem.price) // problem.domain_size):
        for _ in range(replicas[domain == own].sum() - problem.domain_size * problem.width):
            need = problem.weight / np.maximum(replicas - 1, 1)
            replicas[np.where((domain == own) & (replicas > 1), need, np.inf).argmin()] -= 1
    return greedy_replicas(problem, domain, replicas)
