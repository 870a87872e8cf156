"""Which node each expert group lives on. Every node has the same number of groups."""

import numpy as np

from sglang_ep.planning.placement.layout import Floats
from sglang_ep.planning.split import EMPTY, Ints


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
