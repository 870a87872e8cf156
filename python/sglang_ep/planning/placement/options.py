"""The best placement that a layer's search has found for each number of moves."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_ep.planning.compiled import inner
from sglang_ep.planning.placement.layout import Floats, Layout, Problem, summed_peaks


class Options(NamedTuple):
    """score: [slots + 1] the summed peaks, by moves; inf where there is none. placement: [slots + 1, slots]."""

    score: Floats
    placement: NDArray[np.int32]


@inner
def no_options(slots: int) -> Options:
    return Options(np.full(slots + 1, np.inf), np.empty((slots + 1, slots), np.int32))


@inner
def offer(problem: Problem, layout: Layout, options: Options) -> float:
    """Keep the layout if it is the best so far for its number of moves. Returns its score."""
    moves = 0
    for rank in range(len(layout.load)):
        for slot in range(rank * problem.width, (rank + 1) * problem.width):
            moves += problem.price[rank, layout.expert[slot]] > 0
    score = summed_peaks(problem, layout)
    if score < options.score[moves]:
        options.score[moves] = score
        for slot in range(len(layout.expert)):
            options.placement[moves, slot] = layout.expert[slot]
    return score
