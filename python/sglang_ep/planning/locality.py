"""Among the splits with the same peak, one that keeps routes on their own rank, and then in their own node."""

import numpy as np
from numba import njit

from sglang_ep.planning.compiled import lean
from sglang_ep.planning.flow import drain
from sglang_ep.planning.split import EMPTY, Ints, Split, is_replicated, nearest_split


@njit(cache=True)
def stay_near(counts: Ints, balanced: Split, node_size: int) -> Split:
    """Levelling also evens out ranks that nobody waits for. This starts again, and moves only what the peak needs."""
    ranks, width, peak = len(counts), balanced.width, balanced.cost.max()
    held, reading = balanced.expert.copy(), np.zeros(ranks, np.int64)
    if balanced.expert_cost:
        # Only the seats that are awake may be used, and each is paid for whatever it gets.
        for seat in range(len(held)):
            if balanced.routes[seat]:
                reading[balanced.rank[seat]] += balanced.expert_cost
            else:
                held[seat] = EMPTY
    split = nearest_split(counts, held.reshape(ranks, width), node_size, 0)
    split.cost[:] += reading

    # Routes that come from the seat's own rank are hidden at first, so that the others go before them.
    for sign in (-1, 1):
        _add_own_routes(split, counts, sign)
        _drain_near(split, peak, node_size)
    return split


@lean
def _add_own_routes(split: Split, counts: Ints, sign: int) -> None:
    """The ranks' costs stay as they are."""
    for seat in range(len(split.expert)):
        if split.expert[seat] != EMPTY and is_replicated(split, split.expert[seat]):
            split.routes[seat] += sign * counts[split.rank[seat], split.expert[seat]]


@njit(cache=True)
def _drain_near(split: Split, ceiling: int, node_size: int) -> None:
    ranks = len(split.cost)
    if node_size < ranks:
        for node in range(ranks // node_size):
            drain(split, ceiling, np.arange(ranks) // node_size != node)
    drain(split, ceiling, np.zeros(ranks, np.bool_))
