"""Keep apart the experts that are busy in the same steps, which their totals do not show.

This lowers the sum over steps and ranks of the squared load, which needs only the experts' pairwise products.
"""

import numpy as np

from sglang_ep.planning.compiled import entry, lean
from sglang_ep.planning.placement.descent import LEAST_COST, Change
from sglang_ep.planning.placement.layout import Floats, Layout, Problem, change
from sglang_ep.planning.placement.options import Options, offer
from sglang_ep.planning.split import EMPTY

_PATIENCE = 8


def separate(problem: Problem, layout: Layout, options: Options, steps: Floats, scratch: Floats) -> None:
    """steps: [experts, steps] those to fit."""
    experts, by_step = len(steps), steps.T.copy()
    pairs, overlap = np.zeros((experts, experts)), np.empty((len(layout.load), experts))
    # Divided by each step's size, so that large steps do not dominate.
    _add_products(steps / steps.sum(axis=0), by_step, pairs)
    _separate(problem, layout, options, pairs, overlap, scratch)


@entry
def _add_products(left: Floats, right: Floats, pairs: Floats) -> None:
    """Not by BLAS, whose rounding differs between hosts: every rank must make the same plan."""
    for expert in range(len(left)):
        for step in range(len(right)):
            factor = left[expert, step]
            for other in range(len(left)):
                pairs[expert, other] += factor * right[step, other]


@entry
def _separate(
    problem: Problem, layout: Layout, options: Options, pairs: Floats, overlap: Floats, scratch: Floats
) -> None:
    """Go round the ranks, and make each one's best change, for as long as the peaks keep falling."""
    ranks = len(layout.load)
    for rank in range(ranks):
        _update(problem, layout, pairs, overlap, rank)
    lowest, idle = offer(problem, layout, options), 0
    for turn in range(4 * len(layout.expert)):
        best = _best_change(problem, layout, pairs, overlap, turn % ranks, scratch)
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


@lean
def _update(problem: Problem, layout: Layout, pairs: Floats, overlap: Floats, rank: int) -> None:
    """overlap: [ranks, experts] the product of each rank's load with each expert's."""
    for other in range(len(pairs)):
        overlap[rank, other] = 0
    for slot in range(rank * problem.width, (rank + 1) * problem.width):
        expert = layout.expert[slot]
        part = 1 / layout.replicas[expert]
        for other in range(len(pairs)):
            overlap[rank, other] += part * pairs[expert, other]


@lean
def _best_change(
    problem: Problem, layout: Layout, pairs: Floats, overlap: Floats, rank: int, scratch: Floats
) -> Change:
    width, price, part = problem.width, problem.price, scratch[0]
    start = rank // problem.domain_size * problem.domain_size * width
    # Each expert's product with the mean of its holders' loads.
    at_home = scratch[1]
    for expert in range(len(pairs)):
        part[expert], at_home[expert] = 1 / layout.replicas[expert], 0
    for slot in range(len(layout.expert)):
        expert = layout.expert[slot]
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
