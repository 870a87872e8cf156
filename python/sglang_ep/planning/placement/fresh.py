"""The best placement that can be found with no regard to where the experts are."""

import numpy as np

from sglang_ep.planning.compiled import inner
from sglang_ep.planning.placement.descent import NARROW, descend
from sglang_ep.planning.placement.layout import Floats, Layout, Problem
from sglang_ep.planning.placement.options import Options
from sglang_ep.planning.placement.packing import greedy_replicas, pack
from sglang_ep.planning.split import EMPTY, Ints

# Closer to the bound than this is not worth the time.
CLOSE_ENOUGH = 1.0002
# The search over replica counts gets about this many steps of packing, so small problems are searched widely.
_WORK = 120_000
_MOST_TRIALS = 400
_SETBACK = 0.06


@inner
def lower_bounds(problem: Problem, domain: Ints) -> tuple[float, float]:
    """No peak is below the busiest domain's mean, or below the heaviest replica that cannot be avoided."""
    totals = np.zeros(len(problem.price) // problem.domain_size)
    for expert, weight in enumerate(problem.weight):
        totals[domain[expert]] += weight
    heaviest = (problem.weight / greedy_replicas(problem, domain, np.ones_like(domain))).max()
    return totals.max() / problem.domain_size, heaviest


@inner
def fresh_layout(problem: Problem, domain: Ints, options: Options) -> Layout:
    """problem: its prices must all be 0, so that no move costs anything."""
    bound = max(lower_bounds(problem, domain))
    empty = np.full(len(problem.price) * problem.width, EMPTY)
    replicas = greedy_replicas(problem, domain, np.ones_like(domain))
    best = pack(problem, empty, domain, replicas)
    soft_peak = _soft_peak(best.load)
    descend(problem, best, options, bound, bound * CLOSE_ENOUGH, NARROW)

    # With few slots a rank, the greedy replica counts may pack badly. Give replicas to other experts, and pack again.
    state = 1
    trials = min(_WORK // (len(empty) * (len(problem.price) + 16)), _MOST_TRIALS)
    for _ in range(trials):
        spare = np.flatnonzero(replicas > 1)
        # With few trials a small gain is unlikely to be found, so stop further from the bound.
        if best.load.max() <= bound * (CLOSE_ENOUGH + 0.02 / trials) or not len(spare):
            break
        trial = replicas.copy()
        for _ in range(2):
            state = state * 48271 % 2147483647
            giver, taker = spare[state % len(spare)], state // len(spare) % len(trial)
            if trial[giver] > 1 and trial[taker] < problem.domain_size and domain[giver] == domain[taker]:
                trial[giver] -= 1
                trial[taker] += 1
            if state // 2**20 % 2:
                break
        layout = pack(problem, empty, domain, trial)
        packed = _soft_peak(layout.load)
        # A worse packing is accepted if there are enough trials to improve on it again.
        promising = packed < soft_peak * (1 + _SETBACK * trials / _MOST_TRIALS)
        if promising:
            replicas, soft_peak = trial, packed
        if promising or trials == _MOST_TRIALS:
            descend(problem, layout, options, bound, bound * CLOSE_ENOUGH, NARROW)
            if layout.load.max() < best.load.max():
                best = layout
    return best


@inner
def _soft_peak(load: Floats) -> float:
    """Close to the peak, but it also falls when one of several equally busy ranks does."""
    total = 0.0
    for value in load:
        total += value**16
    return np.sqrt(np.sqrt(np.sqrt(np.sqrt(total))))


@inner
def nearest_order(problem: Problem, placement: Ints) -> Ints:
    """Permute the ranks within each domain, so that each gets the set of experts that it already has the most of."""
    ranks, width = len(problem.price), problem.width
    ordered = np.empty_like(placement)
    cost = np.full((ranks, ranks), np.inf)
    for rank in range(ranks):
        start = rank // problem.domain_size * problem.domain_size
        for source in range(start, start + problem.domain_size):
            cost[rank, source] = 0
            for slot in range(source * width, (source + 1) * width):
                cost[rank, source] += problem.price[rank, placement[slot]]
    left = ranks
    while left:
        cheapest = cost.min()
        for rank in range(ranks):
            for source in range(ranks):
                if cost[rank, source] == cheapest:
                    cost[rank] = cost[:, source] = np.inf
                    for index in range(width):
                        ordered[rank * width + index] = placement[source * width + index]
                    left -= 1
    return ordered
