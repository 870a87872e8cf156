"""The best placement that a layer's search has found for each number of moves."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_ep.jit.compiled import lean
from sglang_ep.planning.placement.layout import Floats, Layout, Problem, summed_peaks


class Options(NamedTuple):
    """The best placement for each number of moves.

    score: [slots + 1] the summed peaks, by moves; inf where there is none. placement: [slots + 1, slots].
    by_step: [2, steps] working memory.
    """

    score: Floats
    placement: NDArray[np.int32]
    by_step: Floats


def no_options(problem: Problem) -> Options:
    slots, steps = len(problem.rank_of), problem.steps.shape[1]
    return Options(np.full(slots + 1, np.inf), np.empty((slots + 1, slots), np.int32), np.empty((2, steps)))


@lean
def offer(problem: Problem, layout: Layout, options: Options) -> float:
    """Keep the layout if it is the best so far for its number of moves. Returns its score."""
    moves = 0
    for rank in range(len(layout.load)):
        for slot in range(rank * problem.width, (rank + 1) * problem.width):
            moves += problem.price[rank, layout.expert[slot]] > 0
    score = summed_peaks(problem, layout, options.by_step)
    if score < options.score[moves]:
        options.score[moves] = score
        for slot in range(len(layout.expert)):
            options.placement[moves, slot] = layout.expert[slot]
    return score
