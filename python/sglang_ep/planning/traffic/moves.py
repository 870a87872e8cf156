"""Which experts a new placement moves, and at what price."""

import numpy as np

from sglang_ep.planning.split import Ints


def holders(slots: Ints, owners: int, experts: int) -> np.ndarray:
    """Mark the experts that each rank or node has, bool [owners, experts]. Each owns an equal run of the slots."""
    held = np.zeros((owners, experts + 1), np.bool_)
    np.put_along_axis(held, slots.reshape(owners, -1), True, axis=1)
    return held[:, :experts]


def move_prices(slots: Ints, ranks: int, nodes: int, experts: int, near: float, far: float) -> np.ndarray:
    """Price each expert on each rank: nothing where `slots` has it, `near` in such a node, and `far` elsewhere."""
    in_node = holders(slots, nodes, experts).repeat(ranks // nodes, axis=0)
    return np.where(holders(slots, ranks, experts), 0, np.where(in_node, near, far))


def within_groups(prices: np.ndarray, slots: Ints, nodes: int, groups: int | None) -> np.ndarray:
    """Bar each expert from the nodes in which `slots` has none of its group."""
    if not groups:
        return prices
    ranks, experts = prices.shape
    allowed = holders(slots // (experts // groups), nodes, groups)
    return np.where(allowed.repeat(ranks // nodes, axis=0).repeat(experts // groups, axis=1), prices, np.inf)


def keeps_groups(slots: Ints, experts: int, nodes: int, groups: int) -> bool:
    """Whether each group of experts is in one node only. groups: 0 if they may be split."""
    return not groups or bool(holders(slots // (experts // groups), nodes, groups).sum() == groups)


def price_of(slots: Ints, prices: np.ndarray) -> float:
    return float(prices[holders(slots, *prices.shape)].sum())


def keep_rows(old: Ints, new: Ints, ranks: int) -> Ints:
    """Order each rank's new experts so that those that stay keep their slots. One that is not needed stays too."""
    result = old.reshape(ranks, -1).tolist()
    for slots, wanted in zip(result, new.reshape(ranks, -1).tolist(), strict=True):
        free = []
        for index, expert in enumerate(slots):
            if expert >= 0 and expert in wanted:
                wanted.remove(expert)
            else:
                free.append(index)
        arriving = [expert for expert in wanted if expert >= 0]
        for index, expert in zip(sorted(free, key=lambda index: slots[index] >= 0), arriving, strict=False):
            slots[index] = expert
    return np.array(result, old.dtype).reshape(old.shape)
