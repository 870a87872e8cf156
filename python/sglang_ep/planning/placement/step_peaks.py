"""Keep apart the experts that are busy in the same steps, which their totals do not show.

This lowers the sum over steps and ranks of the squared load, which needs only the experts' pairwise products.
"""

import numpy as np

from sglang_ep.planning.compiled import inner
from sglang_ep.planning.placement.descent import LEAST_COST, Change
from sglang_ep.planning.placement.layout import Floats, Layout, Problem, change
from sglang_ep.planning.placement.options import Options, offer
from sglang_ep.planning.split import EMPTY

_PATIENCE = 8


@inner
def products(steps: Floats) -> Floats:
    """steps: [experts, steps]. Returns [experts, experts]. Divided by step size, so large steps do not dominate."""
    by_step, pairs = steps.T.copy(), np.zeros((len(steps), len(steps)))
    sizes = by_step.sum(axis=1)
    for expert in range(len(steps)):
        for index in range(len(by_step)):
            factor = by_step[index, expert] / sizes[index]
            for other in range(len(steps)):
                pairs[expert, other] += factor * by_step[index, other]
    return pairs


@inner
def separate(problem: Problem, layout: Layout, options: Options, pairs: Floats) -> None:
    """Go round the ranks, and make each one's best change, for as long as the peaks keep falling."""
    ranks = len(layout.load)
    overlap = np.zeros((ranks, len(pairs)))
    for rank in range(ranks):
        _update(problem, layout, pairs, overlap, rank)
    lowest, idle = offer(problem, layout, options), 0
    for turn in range(4 * len(layout.expert)):
        best = _best_change(problem, layout, pairs, overlap, turn % ranks)
        idle += 1
        if best.slot != EMPTY:
            old = layout.expert[best.slot]
            change(problem, layout, best.slot, best.other, best.expert)
            for rank in range(ranks):
                if layout.holds[rank, old] or layout.holds[rank, layout.expert[best.slot]]:
                    _update(problem, layout, pairs, overlap, rank)
            score = offer(problem, layout, options)
            if score < lowest * (1 - 1e-4):
                lowest, idle = score, 0
        if idle > ranks + _PATIENCE:
            return


@inner
def _update(problem: Problem, layout: Layout, pairs: Floats, overlap: Floats, rank: int) -> None:
    """overlap: [ranks, experts] the product of each rank's load with each expert's."""
    overlap[rank] = 0
    for expert in layout.expert[rank * problem.width : (rank + 1) * problem.width]:
        part = 1 / layout.replicas[expert]
        for other in range(len(pairs)):
            overlap[rank, other] += part * pairs[expert, other]


@inner
def _best_change(problem: Problem, layout: Layout, pairs: Floats, overlap: Floats, rank: int) -> Change:
    width, price, part = problem.width, problem.price, 1 / layout.replicas
    start = rank // problem.domain_size * problem.domain_size * width
    # Each expert's product with the mean of its holders' loads.
    at_home = np.zeros(len(pairs))
    for slot, expert in enumerate(layout.expert):
        at_home[expert] += part[expert] * overlap[slot // width, expert]

    best = Change(1e-12, EMPTY, EMPTY, EMPTY)
    for slot in range(rank * width, (rank + 1) * width):
        old = layout.expert[slot]
        for other in range(start, start + problem.domain_size * width):
            new, holder = layout.expert[other], other // width
            if layout.holds[rank, new]:
                continue
            if not layout.holds[holder, old]:
                gain = part[old] * (overlap[rank, old] - overlap[holder, old] - part[old] * pairs[old, old])
                gain += part[new] * (overlap[holder, new] - overlap[rank, new] - part[new] * pairs[new, new])
                gain = 2 * (gain + 2 * part[old] * part[new] * pairs[old, new])
                moves = price[rank, new] + price[holder, old] - price[rank, old] - price[holder, new]
                if gain > best.merit * max(moves, LEAST_COST):
                    best = Change(gain / max(moves, LEAST_COST), slot, other, EMPTY)
            if layout.replicas[old] > 1:
                fewer, more = 1 / (layout.replicas[old] - 1), 1 / (layout.replicas[new] + 1)
                gain = 2 * fewer * (overlap[rank, old] - at_home[old]) - fewer * part[old] * pairs[old, old]
                gain += 2 * more * (at_home[new] - overlap[rank, new]) - more * part[new] * pairs[new, new]
                # This leaves out the ranks that hold both, where it errs on the safe side.
                gain += 2 * part[old] * more * pairs[old, new]
                moves = price[rank, new] - price[rank, old]
                if gain > best.merit * max(moves, LEAST_COST):
                    best = Change(gain / max(moves, LEAST_COST), slot, EMPTY, new)
    return best
