"""Among the splits with the same peak, one that keeps routes on their own rank, and then in their own node."""

import numpy as np

from sglang_ep.jit.cache import cached
from sglang_ep.jit.compiled import lean
from sglang_ep.planning.flow import drain
from sglang_ep.planning.split import EMPTY, Ints, Split, is_replicated, nearest_split


@cached()
def stay_near(counts: Ints, balanced: Split, node_size: int) -> Split:
    """Split again, moving only enough routes to match `balanced`'s peak: evening out lighter ranks saves no time."""
    ranks, width, peak = len(counts), balanced.width, balanced.cost.max()
    held, reading = balanced.expert.copy(), np.zeros(ranks, np.int64)
    if balanced.expert_cost:
        # Use only the rows that have routes in `balanced`, and charge for reading each up front.
        for row in range(len(held)):
            if balanced.routes[row]:
                reading[balanced.rank[row]] += balanced.expert_cost
            else:
                held[row] = EMPTY
    split = nearest_split(counts, held.reshape(ranks, width), node_size, 0)
    split.cost[:] += reading

    # The first pass leaves out routes that are on their source rank, so that they are the last to be moved.
    for sign in (-1, 1):
        _add_own_routes(split, counts, sign)
        _drain_near(split, peak, node_size)
    return split


@lean
def _add_own_routes(split: Split, counts: Ints, sign: int) -> None:
    """Add (sign 1) or remove (-1) each replica's routes from its own rank, without changing the ranks' costs."""
    for row in range(len(split.expert)):
        if split.expert[row] != EMPTY and is_replicated(split, split.expert[row]):
            split.routes[row] += sign * counts[split.rank[row], split.expert[row]]


@cached()
def _drain_near(split: Split, ceiling: int, node_size: int) -> None:
    ranks = len(split.cost)
    if node_size < ranks:
        for node in range(ranks // node_size):
            drain(split, ceiling, np.arange(ranks) // node_size != node)
    drain(split, ceiling, np.zeros(ranks, np.bool_))
