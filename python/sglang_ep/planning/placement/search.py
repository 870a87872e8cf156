"""One layer's search, which leaves a choice of placements: the more moves, the better the balance.

Its parts are compiled apart, so that a first plan waits only for those that it uses.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from sglang_ep.planning.placement.for_split import split_peak
from sglang_ep.planning.placement.fresh import fresh_layout
from sglang_ep.planning.placement.from_current import FEW_SLOTS, search_from, search_with_split
from sglang_ep.planning.placement.groups import assignments
from sglang_ep.planning.placement.layout import Floats, Problem, new_scratch, prices
from sglang_ep.planning.placement.options import no_options
from sglang_ep.planning.placement.step_peaks import separate
from sglang_ep.planning.split import Ints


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
