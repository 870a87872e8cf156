"""Which node each expert group lives on. Every node has the same number of groups."""

import numpy as np

from sglang_ep.planning.compiled import inner
from sglang_ep.planning.placement.layout import Floats
from sglang_ep.planning.split import EMPTY, Ints


@inner
def assignments(weight: Floats, current: Ints, groups: int, nodes: int) -> list[Ints]:
    """Choices of each expert's node, [experts]. The first is the nearest to `current`; later ones balance better."""
    size = len(weight) // groups
    load = weight.reshape(groups, size).sum(axis=1)
    present = np.zeros((groups, nodes))
    for slot, expert in enumerate(current):
        present[expert // size, slot * nodes // len(current)] += 1

    greedy, totals, room = np.empty(groups, np.int64), np.zeros(nodes), np.full(nodes, groups // nodes)
    for group in np.argsort(-load, kind="mergesort"):
        greedy[group] = node = np.where(room > 0, totals, np.inf).argmin()
        totals[node] += load[group]
        room[node] -= 1
    while _swap(load, greedy, nodes):
        pass
    if not len(current):
        return [np.repeat(greedy, size)]

    home = _most_present(present, groups // nodes)
    found = [np.repeat(home, size)]
    while _swap(load, home, nodes):
        found.append(np.repeat(home, size))
    if _totals(load, greedy, nodes).max() < _totals(load, home, nodes).max():
        together = np.zeros((nodes, nodes))
        for group in range(groups):
            together[greedy[group]] += present[group]
        found.append(np.repeat(_most_present(together, 1)[greedy], size))
    return found


@inner
def _most_present(present: Floats, each: int) -> Ints:
    """present: [things, nodes]. Returns each thing's node, with `each` things on every node."""
    home, room = np.full(len(present), EMPTY), np.full(present.shape[1], each)
    for pair in np.argsort(-present.ravel(), kind="mergesort"):
        thing, node = divmod(pair, present.shape[1])
        if home[thing] == EMPTY and room[node]:
            home[thing] = node
            room[node] -= 1
    return home


@inner
def _totals(load: Floats, home: Ints, nodes: int) -> Floats:
    totals = np.zeros(nodes)
    for group, node in enumerate(home):
        totals[node] += load[group]
    return totals


@inner
def _swap(load: Floats, home: Ints, nodes: int) -> bool:
    """Make the swap of two groups that relieves the busiest node most. Returns whether there was one."""
    totals = _totals(load, home, nodes)
    busiest = totals.argmax()
    lowest, give, take = totals[busiest] * (1 - 1e-9), EMPTY, EMPTY
    for group in range(len(home)):
        for other in range(len(home)):
            shift = load[group] - load[other]
            peak = max(totals[busiest] - shift, totals[home[other]] + shift)
            if home[group] == busiest and home[other] != busiest and peak < lowest:
                lowest, give, take = peak, group, other
    if give != EMPTY:
        home[give], home[take] = home[take], home[give]
    return give != EMPTY
