"""One layer's search, which leaves a choice of placements: the more moves, the better the balance.

Its parts are compiled apart, so that a first plan waits only for those that it uses.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_ep.jit import entry, lean
from sglang_ep.planning.placement.descent import LEAST_COST, Change
from sglang_ep.planning.placement.for_split import split_peak
from sglang_ep.planning.placement.fresh import fresh_layout
from sglang_ep.planning.placement.from_current import FEW_SLOTS, search_from, search_with_split
from sglang_ep.planning.placement.layout import (
    Floats,
    Layout,
    Options,
    Problem,
    change,
    new_scratch,
    no_options,
    offer,
    prices,
)
from sglang_ep.planning.split import EMPTY, Ints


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
    split: bool,
) -> tuple[Ints, Floats, NDArray[np.int32], float, float]:
    """Search one layer's placements, and return the best that was found for each number of moves.

    fitted, scored: [experts, steps] with the same totals, scaled so that the mean rank has 1 in all.
    current: [slots], or empty. groups: 0 if they may be split. thorough: go on if the descent sticks near the mean.
    split: peaks are those of the best split. It needs `current`, and one step.
    Returns the options' moves, rising; their summed peaks, falling; their placements, [options, slots]; the summed
    peak that is good enough; and that of `current`.
    """
    weight, width, domain_size = scored.sum(axis=1), slots // ranks, ranks // nodes if groups else ranks
    price = prices(current, len(weight), ranks, ranks // nodes)
    problem = Problem(weight, scored, price, np.arange(slots) // width, width, domain_size)
    domains = assignments(weight, current, groups, nodes) if groups else [np.zeros(len(weight), np.int64)]
    options, scratch, slack, goal, now = no_options(problem), new_scratch(slots), 1 / (1 - tolerance), 0.0, np.inf
    if split:
        now = split_peak(problem, current)
        evenly = partial(search_from, problem, current, domains, now, slack, thorough, options, scratch)
        # What even shares reach, a split reaches too. With few slots, that shows what there is to aim for.
        least = evenly()[1] if width <= FEW_SLOTS else 0
        lowest, goal = search_with_split(problem, current, domains, slack, least, options, scratch)
        if lowest > goal and not least:
            goal = min(evenly()[1], lowest * slack)
    elif len(current):
        by_slot = (scored / np.bincount(current)[:, None])[current]
        now = by_slot.reshape(ranks, width, -1).sum(axis=1).max(axis=0).sum()
        layout, goal = search_from(problem, current, domains, now, slack, thorough, options, scratch)
    else:
        layout = fresh_layout(problem, domains[-1], options, scratch)
    if scored.shape[1] > 1:
        separate(problem, layout, options, fitted, scratch.floats)
        goal = options.score.min() * slack

    kept = np.flatnonzero(options.score < np.minimum.accumulate(np.append(np.inf, options.score[:-1])))
    return kept, options.score[kept], options.placement[kept], goal, now


# Which node each expert group lives on. Every node has the same number of groups.


def assignments(weight: Floats, current: Ints, groups: int, nodes: int) -> list[Ints]:
    """List ways to give each expert a node, each [experts]. The first moves least; later ones balance better."""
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

    home = _most_present(present, groups // nodes)
    found = [np.repeat(home, size)]
    while _swap(load, home):
        found.append(np.repeat(home, size))
    if np.bincount(greedy, load).max() < np.bincount(home, load).max():
        together = np.zeros((nodes, nodes))
        np.add.at(together, greedy, present)
        found.append(np.repeat(_most_present(together, 1)[greedy], size))
    return found


def _most_present(present: Floats, each: int) -> Ints:
    """Give each group, or set of groups, the node that has most of its slots, with `each` on every node.

    present: [groups or sets, nodes] those slots.
    """
    home, room = [EMPTY] * len(present), [each] * present.shape[1]
    for pair in np.argsort(-present.ravel(), kind="stable").tolist():
        thing, node = divmod(pair, present.shape[1])
        if home[thing] == EMPTY and room[node]:
            home[thing] = node
            room[node] -= 1
    return np.array(home)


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


# Keep apart the experts that are busy in the same steps, which their totals do not show.
#
# This lowers the sum over steps and ranks of the squared load, which needs only the experts' pairwise products.


_PATIENCE = 8
# Only so many experts move, those whose load varies most, and in so many turns. Time then grows as the experts do.
_MOST_MOVABLE, _MOST_TURNS = 384, 640


class Pairs(NamedTuple):
    """The products, over the steps, of a movable expert's load with an expert's and with a rank's.

    of_experts: [experts, movable]. of_ranks: [ranks, movable]. column: [experts] where each is in those, or EMPTY.
    """

    of_experts: Floats
    of_ranks: Floats
    column: Ints


def separate(problem: Problem, layout: Layout, options: Options, steps: Floats, scratch: Floats) -> None:
    """Change the layout so that experts that are busy together are on different ranks. steps: [experts, steps]."""
    # Divided by each step's size, so that large steps do not dominate.
    scaled, column = steps / steps.sum(axis=0), np.full(len(steps), EMPTY)
    movable = np.arange(len(steps))
    if len(steps) > _MOST_MOVABLE:
        movable = np.sort(np.argsort(-scaled.std(axis=1), kind="stable")[:_MOST_MOVABLE])
    column[movable] = np.arange(len(movable))
    pairs = Pairs(np.zeros((len(steps), len(movable))), np.empty((len(layout.load), len(movable))), column)
    _add_products(scaled, steps[movable].T.copy(), pairs.of_experts)
    _separate(problem, layout, options, pairs, scratch)


@entry
def _add_products(left: Floats, right: Floats, products: Floats) -> None:
    """Add `left @ right` to `products`. BLAS rounds differently between hosts, and all ranks must plan alike."""
    for expert in range(len(left)):
        for step in range(len(right)):
            factor = left[expert, step]
            for other in range(right.shape[1]):
                products[expert, other] += factor * right[step, other]


@entry
def _separate(problem: Problem, layout: Layout, options: Options, pairs: Pairs, scratch: Floats) -> None:
    """Go round the ranks, and make each one's best change, for as long as the peaks keep falling."""
    ranks = len(layout.load)
    for rank in range(ranks):
        _update(problem, layout, pairs, rank)
    lowest, idle = offer(problem, layout, options), 0
    for turn in range(min(4 * len(layout.expert), _MOST_TURNS)):
        best = _best_change(problem, layout, pairs, turn % ranks, scratch)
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
def _best_change(problem: Problem, layout: Layout, pairs: Pairs, rank: int, scratch: Floats) -> Change:
    (products, overlap, column), width, price = pairs, problem.width, problem.price
    start = rank // problem.domain_size * problem.domain_size * width
    # at_home: each expert's product with the mean of its holders' loads. others: the slots to try.
    part, at_home, others, tried = scratch[0], scratch[1], scratch[2], 0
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
