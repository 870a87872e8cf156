"""Keep apart the experts that are busy in the same steps, which their totals do not show.

This lowers the sum over steps and ranks of the squared load, which needs only the experts' pairwise products.
"""

from typing import NamedTuple

import numpy as np

from sglang_ep.jit import entry, lean
from sglang_ep.planning.placement.layout import LEAST_COST, Change, Floats, Layout, Options, Problem, change, offer
from sglang_ep.planning.split import EMPTY, Ints

# From this many steps on, half are fitted and half are scored, so that no move is spent on fitting noise.
_STEPS_TO_HOLD_OUT = 32
_MOST_STEPS = 256
_PATIENCE = 8
# Only so many experts move, those whose load varies most, and in so many turns. Time then grows as the experts do.
_MOST_MOVABLE, _MOST_TURNS = 384, 640


def fitted_and_scored(steps: np.ndarray, mean_load: float) -> tuple[Floats, Floats]:
    """Divide one layer's steps, [steps, experts], into those to fit and those to score.

    Both are [experts, steps] with the same totals, scaled so that the mean rank has 1 in all.
    """
    if len(steps) > 1:
        steps = steps[steps.any(axis=1)]
    if len(steps) < _STEPS_TO_HOLD_OUT:
        whole = np.ascontiguousarray(steps.T / np.float64(mean_load), np.float64)
        return whole, whole
    totals = steps.sum(axis=0, dtype=np.float64) / mean_load
    # By the golden ratio, so that no period in the traffic lines up with the choice. Runs of steps, as in `judging`,
    # would leave whole tasks out of the fit if they were recorded one after another.
    order = np.argsort(np.arange(len(steps)) * 0.6180339887498949 % 1)
    samples = []
    for half in np.array_split(order, 2):
        sample = steps[half[:: -(-len(half) // _MOST_STEPS)]].T.astype(np.float64, order="C")
        sizes = sample.sum(axis=0)
        sample *= totals.sum() / sizes.sum()
        # Keep how the sampled steps vary, but correct each expert's total to its total over all steps.
        samples.append(sample + np.outer(totals - sample.sum(axis=1), sizes / sizes.sum()))
    return samples[0], samples[1]


class Pairs(NamedTuple):
    """The products, over the steps, of a movable expert's load with an expert's and with a rank's.

    of_experts: [experts, movable]. of_ranks: [ranks, movable]. column: [experts] where each is in those, or EMPTY.
    """

    of_experts: Floats
    of_ranks: Floats
    column: Ints


def separate(problem: Problem, layout: Layout, options: Options, steps: Floats) -> None:
    """Change the layout so that experts that are busy together are on different ranks. steps: [experts, steps]."""
    # Divided by each step's size, so that large steps do not dominate.
    scaled, column = steps / steps.sum(axis=0), np.full(len(steps), EMPTY)
    movable = np.arange(len(steps))
    if len(steps) > _MOST_MOVABLE:
        movable = np.sort(np.argsort(-scaled.std(axis=1), kind="stable")[:_MOST_MOVABLE])
    column[movable] = np.arange(len(movable))
    pairs = Pairs(np.zeros((len(steps), len(movable))), np.empty((len(layout.load), len(movable))), column)
    _add_products(scaled, steps[movable].T.copy(), pairs.of_experts)
    _separate(problem, layout, options, pairs)


@entry
def _add_products(left: Floats, right: Floats, products: Floats) -> None:
    """Add `left @ right` to `products`. BLAS rounds differently between hosts, and all ranks must plan alike."""
    for expert in range(len(left)):
        for step in range(len(right)):
            factor = left[expert, step]
            for other in range(right.shape[1]):
                products[expert, other] += factor * right[step, other]


@entry
def _separate(problem: Problem, layout: Layout, options: Options, pairs: Pairs) -> None:
    """Go round the ranks, and make each one's best change, for as long as the peaks keep falling."""
    ranks = len(layout.load)
    for rank in range(ranks):
        _update(problem, layout, pairs, rank)
    lowest, idle = offer(problem, layout, options), 0
    for turn in range(min(4 * len(layout.expert), _MOST_TURNS)):
        best = _best_change(problem, layout, pairs, turn % ranks)
        idle += 1
        if best.slot != EMPTY:
            old = layout.expert[best.slot]
            change(problem, layout, best.slot, best.other, best.expert)
            for rank in range(ranks):
                if layout.holds[rank, old] or layout.holds[rank, layout.expert[best.slot]]:
                    _update(problem, layout, pairs, rank)
            score = offer(problem, layout, options)
            if score < lowest * (1 - 1e-4):
                lowest, idle = score, 0
        if idle > ranks + _PATIENCE:
            return


@lean
def _update(problem: Problem, layout: Layout, pairs: Pairs, rank: int) -> None:
    overlap = pairs.of_ranks[rank]
    for other in range(len(overlap)):
        overlap[other] = 0
    for slot in range(rank * problem.width, (rank + 1) * problem.width):
        products, part = pairs.of_experts[layout.expert[slot]], 1 / layout.replicas[layout.expert[slot]]
        for other in range(len(overlap)):
            overlap[other] += part * products[other]


@lean
def _best_change(problem: Problem, layout: Layout, pairs: Pairs, rank: int) -> Change:
    (products, overlap, column), width, price = pairs, problem.width, problem.price
    start = rank // problem.domain_size * problem.domain_size * width
    # at_home: each expert's product with the mean of its holders' loads. others: the slots to try.
    part, at_home, others, tried = problem.floats[0], problem.floats[1], problem.floats[2], 0
    for expert in range(len(column)):
        part[expert], at_home[expert] = 1 / layout.replicas[expert], 0
    for slot in range(len(layout.expert)):
        expert = layout.expert[slot]
        if column[expert] != EMPTY:
            at_home[expert] += part[expert] * overlap[problem.rank_of[slot], column[expert]]
            if start <= slot < start + problem.domain_size * width and not layout.holds[rank, expert]:
                others[tried], tried = slot, tried + 1

    best = Change(1e-12, EMPTY, EMPTY, EMPTY)
    for slot in range(rank * width, (rank + 1) * width):
        old = layout.expert[slot]
        own = column[old]
        for index in range(tried if own != EMPTY else 0):
            other = int(others[index])
            new, holder = layout.expert[other], problem.rank_of[other]
            theirs = column[new]
            if not layout.holds[holder, old]:
                gain = part[old] * (overlap[rank, own] - overlap[holder, own] - part[old] * products[old, own])
                gain += part[new] * (
                    overlap[holder, theirs] - overlap[rank, theirs] - part[new] * products[new, theirs]
                )
                gain = 2 * (gain + 2 * part[old] * part[new] * products[old, theirs])
                moves = price[rank, new] + price[holder, old] - price[rank, old] - price[holder, new]
                if gain > best.merit * max(moves, LEAST_COST):
                    best = Change(gain / max(moves, LEAST_COST), slot, other, EMPTY)
            if layout.replicas[old] > 1:
                fewer, more = 1 / (layout.replicas[old] - 1), 1 / (layout.replicas[new] + 1)
                gain = 2 * fewer * (overlap[rank, own] - at_home[old]) - fewer * part[old] * products[old, own]
                gain += 2 * more * (at_home[new] - overlap[rank, theirs]) - more * part[new] * products[new, theirs]
                # This leaves out the ranks that hold both, where it errs on the safe side.
                gain += 2 * part[old] * more * products[old, theirs]
                moves = price[rank, new] - price[rank, old]
                if gain > best.merit * max(moves, LEAST_COST):
                    best = Change(gain / max(moves, LEAST_COST), slot, EMPTY, new)
    return best
