"""Which experts a new placement moves, and at what price."""

import numpy as np

from sglang_ep.jit import entry
from sglang_ep.planning.loads import holders
from sglang_ep.planning.split import EMPTY, Ints


def move_prices(slots: Ints, ranks: int, nodes: int, experts: int, near: float, far: float) -> np.ndarray:
    """Price each expert on each rank: nothing where `slots` has it, `near` in such a node, and `far` elsewhere."""
    prices = np.where(holders(slots, nodes, experts), near, far).repeat(ranks // nodes, axis=0)
    prices[holders(slots, ranks, experts)] = 0
    return prices


def within_groups(prices: np.ndarray, slots: Ints, nodes: int, groups: int | None) -> np.ndarray:
    """Bar each expert from the nodes in which `slots` has none of its group."""
    if not groups:
        return prices
    ranks, experts = prices.shape
    allowed = holders(slots // (experts // groups), nodes, groups)
    return np.where(allowed.repeat(ranks // nodes, axis=0).repeat(experts // groups, axis=1), prices, np.inf)


def keep_rows(old: Ints, new: Ints, ranks: int) -> Ints:
    """Order each rank's new experts so that those that stay keep their slots. One that is not needed stays too."""
    slots, wanted = (np.array(each, np.int64, order="C").reshape(ranks, -1) for each in (old, new))
    _take_in(slots, wanted, np.zeros(slots.shape, np.bool_))
    return slots.astype(old.dtype).reshape(old.shape)


@entry
def _take_in(slots: Ints, wanted: Ints, settled: np.ndarray) -> None:
    """Put each rank's wanted experts in its slots. All are [ranks, width], and are changed."""
    ranks, width = slots.shape
    for rank in range(ranks):
        # An expert takes a slot that has it already; failing that an empty one; and failing that any.
        for attempt in range(3):
            for index in range(width):
                for slot in range(width if wanted[rank, index] != EMPTY else 0):
                    suits = attempt == 2 or slots[rank, slot] == (EMPTY if attempt else wanted[rank, index])
                    if suits and not settled[rank, slot]:
                        slots[rank, slot], settled[rank, slot], wanted[rank, index] = wanted[rank, index], True, EMPTY
                        break
